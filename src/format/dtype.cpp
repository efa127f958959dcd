#include "format/dtype.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "format/limits.hpp"

namespace stepkeep {
namespace {

struct Facts {
  std::string_view name;
  std::size_t size;
};

/// In the order of DType.
constexpr auto facts = std::to_array<Facts>(
    {{"BOOL", 1},        {"U8", 1},      {"I8", 1},          {"U16", 2},     {"I16", 2},
     {"U32", 4},         {"I32", 4},     {"U64", 8},         {"I64", 8},     {"F16", 2},
     {"BF16", 2},        {"F32", 4},     {"F64", 8},         {"C64", 8},     {"F8_E4M3", 1},
     {"F8_E4M3FNUZ", 1}, {"F8_E5M2", 1}, {"F8_E5M2FNUZ", 1}, {"F8_E8M0", 1}, {"F4", 1}});

}  // namespace

std::string_view to_string(DType dtype) { return facts.at(static_cast<std::size_t>(dtype)).name; }

std::size_t element_size(DType dtype) { return facts.at(static_cast<std::size_t>(dtype)).size; }

std::optional<DType> parse_dtype(std::string_view name) {
  const auto* found = std::ranges::find(facts, name, &Facts::name);
  if (found == facts.end()) return std::nullopt;
  return static_cast<DType>(found - facts.begin());
}

std::optional<std::size_t> checked_bytes(DType dtype, const Shape& shape) {
  if (shape.size() > limits::dimensions) return std::nullopt;
  // Zeros are left out of the product, so that no part of an empty tensor's shape overflows.
  auto bytes = static_cast<std::int64_t>(element_size(dtype));
  for (const auto size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes)) {
      return std::nullopt;
    }
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : static_cast<std::size_t>(bytes);
}

Shape frame_of(const Tensor& tensor) {
  const auto& whole = whole_shape(tensor);
  if (!is_flat_slice(tensor)) return whole;
  const auto bytes = checked_bytes(tensor.dtype, whole).value_or(0);
  return {static_cast<std::int64_t>(bytes / element_size(tensor.dtype))};
}

bool fits_its_whole(const Tensor& tensor) {
  if (!tensor.slice) return true;
  const auto whole = frame_of(tensor);
  const auto& offset = tensor.slice->offset;
  const auto axes = tensor.shape.size();
  if (whole.size() != axes || offset.size() != axes ||
      !checked_bytes(tensor.dtype, tensor.slice->whole)) {
    return false;
  }
  for (std::size_t axis = 0; axis < axes; ++axis) {
    if (offset[axis] < 0 || offset[axis] > whole[axis] - tensor.shape[axis]) return false;
  }
  return true;
}

std::string describe_type(const Tensor& tensor) {
  return cat(to_string(tensor.dtype), ' ', format_shape(whole_shape(tensor)));
}

}  // namespace stepkeep
