#pragma once

#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// Whether the tensor's strides are row-major, without gaps.
bool is_packed(const Tensor& tensor);

}  // namespace stepkeep
