#pragma once

#include "stepkeep/libtorch/optimizer.hpp"

namespace stepkeep::libtorch {

/// The format registered for the class of `optimizer`, or else for one of its bases.
detail::OptimizerFormat format_of(const torch::optim::Optimizer& optimizer);

}  // namespace stepkeep::libtorch
