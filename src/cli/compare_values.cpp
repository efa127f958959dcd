#include "cli/compare_values.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <mutex>
#include <vector>

#include "base/parallel.hpp"
#include "base/vectorised.hpp"
#include "tensor/convert.hpp"
#include "tensor/tensor_bytes.hpp"

namespace stepkeep::cli {
namespace {

Tensor as_f64(const Tensor& tensor) {
  return Converter::view(tensor, std::make_shared<Converter>(tensor, DType::f64));
}

/// Some elements of one side.
struct Elements {
  std::span<const std::byte> bytes;
  const double* values;
};

/// The bits decide what has changed: a double cannot tell large integers apart, and equates 0 with
/// -0.
template <class Bits>
ValueChange compare_elements(Elements left, Elements right) {
  return vectorised([=] {
    std::int64_t changed = 0;
    std::int64_t nan = 0;
    std::int64_t largest = 0;  // Distances are ordered as their bits, whose maximum vectorises.
    for (std::size_t i = 0; i < left.bytes.size() / sizeof(Bits); ++i) {
      const std::int64_t differs =
          element_at<Bits>(left.bytes, i) != element_at<Bits>(right.bytes, i);
      const std::int64_t is_left_nan = std::isnan(left.values[i]);
      const std::int64_t is_right_nan = std::isnan(right.values[i]);
      const auto distance = std::fabs(left.values[i] - right.values[i]);
      const std::int64_t has_distance = !std::isnan(distance);
      changed += differs & ~(is_left_nan & is_right_nan);
      nan += is_left_nan ^ is_right_nan;
      largest = std::max(largest, std::bit_cast<std::int64_t>(distance) & -has_distance);
    }
    return ValueChange{
        .changed = static_cast<std::uint64_t>(changed),
        .nan = static_cast<std::uint64_t>(nan),
        .largest = changed > nan ? std::optional(std::bit_cast<double>(largest)) : std::nullopt};
  });
}

ValueChange compare_elements(std::size_t size, Elements left, Elements right) {
  switch (size) {
    case 1:
      return compare_elements<std::uint8_t>(left, right);
    case 2:
      return compare_elements<std::uint16_t>(left, right);
    case 4:
      return compare_elements<std::uint32_t>(left, right);
    default:
      return compare_elements<std::uint64_t>(left, right);
  }
}

void add(ValueChange& total, const ValueChange& part) {
  total.elements += part.elements;
  total.changed += part.changed;
  total.nan += part.nan;
  total.largest = std::max(total.largest, part.largest);
}

/// Compares the block at `offset` of two tensors that have one dtype.
ValueChange compare_block(const Tensor& left, const Tensor& right, std::size_t offset) {
  // New memory for each block would cost more than the comparison.
  thread_local std::vector<std::byte> memory;
  const auto bytes = std::min(tensor_block_bytes, left.bytes() - offset);
  memory.resize(std::max(memory.size(), 2 * bytes));
  const auto left_block = std::span(memory).first(bytes);
  const auto right_block = std::span(memory).last(bytes);
  left.read(offset, left_block);
  right.read(offset, right_block);

  const auto size = element_size(left.dtype);
  ValueChange total{.elements = bytes / size};
  std::vector<double> left_values(std::min(elements_in_cache, total.elements));
  auto right_values = left_values;
  for (std::size_t begin = 0; begin < bytes; begin += elements_in_cache * size) {
    const auto lefts = left_block.subspan(begin, std::min(elements_in_cache * size, bytes - begin));
    const auto rights = right_block.subspan(begin, lefts.size());
    if (std::memcmp(lefts.data(), rights.data(), lefts.size()) == 0) continue;
    const bool is_numeric =
        widen(left.dtype, lefts, left_values) && widen(right.dtype, rights, right_values);
    auto part = compare_elements(size, {lefts, left_values.data()}, {rights, right_values.data()});
    if (!is_numeric) part.largest.reset();
    add(total, part);
  }
  return total;
}

}  // namespace

bool are_comparable(const Tensor& left, const Tensor& right) {
  return left.shape == right.shape &&
         (left.dtype == right.dtype || (is_convertible(left.dtype) && is_convertible(right.dtype)));
}

std::vector<ValueChange> compare_values(std::span<const TensorPair> pairs, std::size_t threads,
                                        const Progress& progress) {
  const auto is_mixed = [](const TensorPair& pair) {
    return pair.first->dtype != pair.second->dtype;
  };
  const auto compared_size = [&](const TensorPair& pair) {
    return element_size(is_mixed(pair) ? DType::f64 : pair.first->dtype);
  };
  std::vector<std::pair<std::size_t, std::size_t>> blocks;
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    const auto& left = *pairs[i].first;
    const auto bytes = left.bytes() / element_size(left.dtype) * compared_size(pairs[i]);
    for (std::size_t offset = 0; offset < bytes; offset += tensor_block_bytes)
      blocks.emplace_back(i, offset);
  }
  std::vector<ValueChange> changes(pairs.size());
  std::mutex mutex;
  parallel_for(blocks.size(), threads, [&](std::size_t index) {
    const auto [number, offset] = blocks[index];
    const auto [left, right] = pairs[number];
    const auto part = is_mixed(pairs[number]) ? compare_block(as_f64(*left), as_f64(*right), offset)
                                              : compare_block(*left, *right, offset);
    if (progress) progress(part.elements * element_size(left->dtype));
    const std::scoped_lock guard(mutex);
    add(changes[number], part);
  });
  return changes;
}

}  // namespace stepkeep::cli
