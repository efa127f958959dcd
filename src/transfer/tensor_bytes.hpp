#pragma once

#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// Whether the tensor's row-major bytes simply lie at `data`.
bool is_plain_memory(const Tensor& tensor);

}  // namespace stepkeep
