#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// For each tensor, the index of the first one that views the same elements.
std::vector<std::size_t> first_of_ties(std::span<const Tensor> tensors);

}  // namespace stepkeep
