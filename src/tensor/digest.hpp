#pragma once

#include <span>
#include <string>
#include <vector>

#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// For each tensor, a fast digest (XXH3) of its dtype, shape and values, wherever those are.
/// Manifests hold what is made from these, so the method must never change.
std::vector<std::string> digest_tensors(std::span<const Tensor> tensors, std::size_t threads);

}  // namespace stepkeep
