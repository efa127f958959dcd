#include "tensor/health.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "base/text.hpp"
#include "base/vectorised.hpp"
#include "format/dtype.hpp"
#include "tensor/tensor_bytes.hpp"

namespace stepkeep {
namespace {

/// Calls `take` for each element, with the sign bit if its other bits are at least `lowest`, and
/// otherwise with 0. Adding the distance from `lowest` to the sign bit carries into that bit, which
/// leaves a loop that vectorises anywhere.
template <class Bits>
void compare_magnitudes(Bits lowest, std::span<const std::byte> bytes, const auto& take) {
  constexpr Bits sign = Bits{1} << (8 * sizeof(Bits) - 1);
  const Bits distance = sign - lowest;
  for (std::size_t i = 0; i < bytes.size() / sizeof(Bits); ++i) {
    Bits bits = 0;
    std::memcpy(&bits, bytes.data() + i * sizeof(Bits), sizeof(Bits));
    take(static_cast<Bits>(((bits & (sign - 1)) + distance) & sign));
  }
}

template <class Bits>
std::uint64_t count_magnitudes_from(Bits lowest, std::span<const std::byte> bytes) {
  // Most data has none, and looking for one is faster than counting.
  const auto any = vectorised([=] {
    Bits found = 0;
    compare_magnitudes(lowest, bytes, [&](Bits reached) { found |= reached; });
    return found;
  });
  std::uint64_t count = 0;
  if (any != 0) compare_magnitudes(lowest, bytes, [&](Bits reached) { count += reached != 0; });
  return count;
}

/// In IEEE formats, every magnitude above infinity's is a NaN.
template <class Bits>
NonFinite count_ieee(Bits infinity, std::span<const std::byte> bytes) {
  const auto all = count_magnitudes_from(infinity, bytes);
  const auto nans = all == 0 ? 0 : count_magnitudes_from<Bits>(infinity + 1, bytes);
  return {.nans = nans, .infinities = all - nans};
}

NonFinite count_nan_byte(std::uint8_t nan, std::span<const std::byte> bytes) {
  return {.nans = static_cast<std::uint64_t>(std::ranges::count(bytes, std::byte{nan}))};
}

/// A model's tensors are weights, also where their framework gives them no role.
Role judged_role(const Tensor& tensor, bool is_model) {
  return is_model && tensor.role == Role::other ? Role::parameter : tensor.role;
}

}  // namespace

NonFinite count_non_finite(DType dtype, std::span<const std::byte> bytes) {
  switch (dtype) {
    case DType::f16:
      return count_ieee<std::uint16_t>(0x7c00, bytes);
    case DType::bf16:
      return count_ieee<std::uint16_t>(0x7f80, bytes);
    case DType::f32:
    case DType::c64:
      return count_ieee<std::uint32_t>(0x7f80'0000, bytes);
    case DType::f64:
      return count_ieee<std::uint64_t>(0x7ff0'0000'0000'0000, bytes);
    case DType::f8_e5m2:
      return count_ieee<std::uint8_t>(0x7c, bytes);
    case DType::f8_e4m3:
      return {.nans = count_magnitudes_from<std::uint8_t>(0x7f, bytes)};
    case DType::f8_e4m3fnuz:
    case DType::f8_e5m2fnuz:
      return count_nan_byte(0x80, bytes);
    case DType::f8_e8m0:
      return count_nan_byte(0xff, bytes);
    default:
      return {};
  }
}

namespace {

/// The item's weights, each with its counts.
std::pair<std::vector<Tensor>, std::vector<NonFinite>> count_in_weights(const CapturedItem& item,
                                                                        std::size_t threads) {
  auto weights = item.state.tensors;
  std::erase_if(weights, [&](const Tensor& tensor) {
    const auto role = judged_role(tensor, item.is_model());
    return !is_float(tensor.dtype) || role == Role::other || role == Role::optimizer_state;
  });
  std::vector<NonFinite> counts(weights.size());
  std::mutex mutex;
  for_each_block(weights, threads, [&](std::size_t tensor, std::size_t, auto bytes) {
    const auto found = count_non_finite(weights[tensor].dtype, bytes);
    const std::scoped_lock guard(mutex);
    counts[tensor] += found;
  });
  return {std::move(weights), std::move(counts)};
}

/// Such as "NaN in 'bias'", or an empty string.
std::string judge(const Tensor& tensor, Role role, NonFinite found, const NonFiniteByName& noted) {
  if (found.nans + found.infinities == 0) return "";
  const auto own = noted.find(tensor.name);
  const auto at_start = own == noted.end() ? NonFinite{} : own->second;
  if (found.nans > at_start.nans) return cat("NaN in ", quote(tensor.name));
  // Buffers and optimizers use infinity as a value, as for a running minimum.
  const bool has_grown = is_parameter(role) && found.infinities > at_start.infinities;
  return has_grown ? cat("infinity in ", quote(tensor.name)) : "";
}

}  // namespace

std::string find_divergence(const CapturedItem& item, std::size_t threads) {
  const auto [weights, counts] = count_in_weights(item, threads);
  std::string found;
  for (std::size_t i = 0; i < weights.size() && found.empty(); ++i)
    found = judge(weights[i], judged_role(weights[i], item.is_model()), counts[i],
                  item.non_finite_at_start);
  return found;
}

NonFiniteByName note_non_finite(const CapturedItem& item, std::size_t threads) {
  auto [weights, counts] = count_in_weights(item, threads);
  NonFiniteByName noted;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const auto& tensor = weights[i];
    const bool is_all_nan = counts[i].nans * element_size(tensor.dtype) >= tensor.bytes();
    if (tensor.role == Role::parameter || (is_all_nan && tensor.role != Role::buffer))
      counts[i].nans = 0;
    if (counts[i].nans + counts[i].infinities > 0) noted.emplace(tensor.name, counts[i]);
  }
  return noted;
}

void HealthCheck::add(const Tensor& tensor, std::span<const std::byte> bytes) {
  const auto role = judged_role(tensor, file_.is_model);
  if (role == Role::other || !unhealthy_.empty()) return;
  if (std::exchange(current_, &tensor) != &tensor) found_ = {};
  found_ += count_non_finite(tensor.dtype, bytes);
  const auto fault = judge(tensor, role, found_, file_.non_finite_at_start);
  if (!fault.empty()) unhealthy_ = cat(fault, " of ", file_.name);
}

}  // namespace stepkeep
