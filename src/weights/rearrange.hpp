#pragma once

// Between a model's tensors and those that its ExportPlan makes of them. Nothing is read until it
// is used.

#include "weights/export_plan.hpp"

namespace stepkeep {

struct PublishedTensor {
  Tensor tensor;
  std::set<std::string> sources;  ///< The model's tensors that it has elements of.
};

/// What is made only of tensors that `own` lacks, such as frozen ones, is absent. A tensor that is
/// left out stays as a further name of one that it is tied to. Throws Error{state_mismatch} if the
/// plan does not fit.
std::vector<PublishedTensor> to_published(const std::vector<Tensor>& own, const ExportPlan& plan);

/// The way back.
std::vector<Tensor> from_published(const std::vector<Tensor>& published, const ExportPlan& plan);

/// The values of `tensor`, stored by themselves even if it is tied.
Tensor untied(const Tensor& tensor);

}  // namespace stepkeep
