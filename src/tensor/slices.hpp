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

/// What `join_slices` has made `whole` of, without empty and repeated slices.
std::vector<Tensor> slices_of(const Tensor& whole);

/// Gives at least those slices of one name that overlap `target`, which is a slice or the whole.
using FindSlices = std::function<std::vector<Tensor>(const Tensor& target)>;
/// Gives the numbers of the saved parts in which `FindSlices` would look, and reads none.
using FindParts = std::function<std::vector<std::size_t>(const Tensor& target)>;

/// An access to `whole` that finds its slices when it is first read. A `window` finds only its own.
/// Either throws Error{malformed} if they leave a hole.
std::shared_ptr<const TensorAccess> join_on_demand(Tensor whole, FindSlices find,
                                                   FindParts find_parts, std::string source);
bool is_joined_on_demand(const Tensor& tensor);
/// The parts that `window` is going to open. None, unless `whole` is joined on demand.
std::vector<std::size_t> parts_for_window(const Tensor& whole, const Tensor& target);

/// Adds one rank's value of a partitioned item to those of the ranks before it. Where two differ
/// that are not both objects or both arrays, the first holds.
void merge_values(Json& merged, Json value);

/// The part of `whole` that `target` stands for.
Tensor window(const Tensor& whole, const Tensor& target);

}  // namespace stepkeep
