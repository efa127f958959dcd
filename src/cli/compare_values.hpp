#pragma once

#include <cstdint>
#include <optional>

#include "base/interrupt.hpp"
#include "policy/matching.hpp"

namespace stepkeep::cli {

struct ValueChange {
  std::uint64_t elements = 0;
  std::uint64_t changed = 0;  ///< Elements with other bits. One NaN equals another.
  std::uint64_t nan = 0;      ///< Those of them that are NaN on one side.
  /// The largest absolute difference among the rest. Empty for a dtype that `widen` does not know.
  std::optional<double> largest{};
};

/// Whether the shapes are equal, and the dtypes are equal or both convertible.
bool are_comparable(const Tensor& left, const Tensor& right);

/// The change in each pair, whose tensors must be comparable. `progress` hears of the first ones'
/// bytes.
std::vector<ValueChange> compare_values(std::span<const TensorPair> pairs, std::size_t threads,
                                        const Progress& progress);

}  // namespace stepkeep::cli
