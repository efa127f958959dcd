#pragma once

// Between DLPack's description of a tensor and the core's.

#include "stepkeep.h"
#include "stepkeep/tensor.hpp"

namespace stepkeep::c {

/// The caller's tensor as the core's, which calls `release` when it dies. A throw calls it too.
Tensor borrow(const stepkeep_tensor& given);

/// A struct with the name, dtype and shape of `tensor`, into which it points.
stepkeep_tensor describe(const Tensor& tensor);

}  // namespace stepkeep::c
