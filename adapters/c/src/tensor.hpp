#pragma once

// Between DLPack's description of a tensor and the core's.

#include "stepkeep.h"
#include "stepkeep/tensor.hpp"

namespace stepkeep::c {

/// Takes over the duty to call `release`, even if it throws.
Tensor borrow(const stepkeep_tensor& given);

/// Name, dtype and shape, which point into `tensor`.
stepkeep_tensor describe(const Tensor& tensor);

}  // namespace stepkeep::c
