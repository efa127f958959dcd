#pragma once

// Between slices and the whole tensors that they are parts of. Nothing is read until it is used.

#include <string_view>
#include <vector>

#include "stepkeep/json.hpp"
#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// Replaces the slices of each name by one tensor. Slices that repeat each other count once.
/// Throws Error{malformed} unless the others cover their whole exactly.
std::vector<Tensor> join_slices(std::vector<Tensor> tensors, std::string_view source);

/// Adds one rank's value of a partitioned item to those of the ranks before it. Where two differ
/// that are not both objects or both arrays, the first holds.
void merge_values(Json& merged, Json value);

/// The part of `whole` that `target`, a slice, stands for.
Tensor window(const Tensor& whole, const Tensor& target);

}  // namespace stepkeep
