#pragma once

// Which saved tensor goes into which live one.

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "stepkeep/checkpoint.hpp"
#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// For each tensor, the index of the first one that views the same elements.
std::vector<std::size_t> first_of_ties(std::span<const Tensor> tensors);

struct TensorPair {
  const Tensor* first;
  const Tensor* second;
};

struct Match {
  std::vector<TensorPair> copies;  ///< From saved to live. Tied live tensors appear once.
  /// Saved apart but tied in the live model, which is fine only if their values are equal.
  std::vector<TensorPair> must_be_equal;
  LoadReport report;
};

/// Which differences the caller has asked to allow.
struct Allowances {
  std::function<bool(const Tensor& live)> may_be_missing;
  std::function<bool(const Tensor& saved)> leave_unused;
};

/// Pairs tensors by name. Throws Error{state_mismatch} listing every other difference in names,
/// shapes and dtypes.
Match match_tensors(std::span<const Tensor> saved, std::span<const Tensor> live,
                    const Allowances& allowances);

}  // namespace stepkeep
