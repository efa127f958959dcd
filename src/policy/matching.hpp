#pragma once

// Which saved tensor goes into which live one.

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "format/ties.hpp"
#include "stepkeep/checkpoint.hpp"
#include "stepkeep/tensor.hpp"

namespace stepkeep {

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
  bool may_be_surplus = false;  ///< Any saved tensor that has no live one.
  /// With false, any name may be missing or surplus, provided that some tensor is loaded. Where
  /// `may_be_surplus` is set too, as for one stage of a pipeline, none need be.
  bool strict = true;
};

/// Pairs tensors by name. Throws Error{state_mismatch} listing every other difference in names,
/// shapes and dtypes.
Match match_tensors(std::span<const Tensor> saved, std::span<const Tensor> live,
                    const Allowances& allowances);

}  // namespace stepkeep
