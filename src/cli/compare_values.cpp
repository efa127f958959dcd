#include "cli/compare_values.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "tensor/convert.hpp"
#include "tensor/copy.hpp"

namespace stepkeep::cli {
namespace {

Tensor as_f64(const Tensor& tensor) {
  return Converter::view(tensor, std::make_shared<Converter>(tensor, DType::f64));
}

void count_change(double left, double right, ValueChange& change) {
  if (std::isnan(left) && std::isnan(right)) return;
  ++change.changed;
  if (std::isnan(left) || std::isnan(right)) {
    ++change.nan;
  } else {
    change.largest = std::max(change.largest.value_or(0), std::fabs(left - right));
  }
}

}  // namespace

bool are_comparable(const Tensor& left, const Tensor& right) {
  return left.shape == right.shape &&
         (left.dtype == right.dtype || (is_convertible(left.dtype) && is_convertible(right.dtype)));
}

ValueChange compare_values(const Tensor& left, const Tensor& right) {
  if (left.dtype != right.dtype) return compare_values(as_f64(left), as_f64(right));
  const auto size = element_size(left.dtype);
  ValueChange change{.elements = left.bytes() / size};
  std::vector<double> left_values;
  std::vector<double> right_values;
  for_each_block(left, right, [&](auto lefts, auto rights) {
    if (std::memcmp(lefts.data(), rights.data(), lefts.size()) == 0) return;
    const bool numeric =
        widen(left.dtype, lefts, left_values) && widen(right.dtype, rights, right_values);
    for (std::size_t i = 0; i < lefts.size() / size; ++i) {
      // The bits decide: a double cannot tell large integers apart, and equates 0 with -0.
      if (std::memcmp(&lefts[i * size], &rights[i * size], size) == 0) continue;
      if (numeric) {
        count_change(left_values[i], right_values[i], change);
      } else {
        ++change.changed;
      }
    }
  });
  return change;
}

}  // namespace stepkeep::cli
