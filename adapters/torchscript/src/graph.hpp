#pragma once

#include <torch/csrc/jit/api/module.h>

#include "stepkeep/json.hpp"

namespace stepkeep::torchscript {

/// A digest of each method of `module` and its children, under names such as "layer1.0.forward".
/// It covers the method's code and constants, and the functions and classes that it uses. Where
/// and when they were compiled does not count.
boost::json::object method_digests(const torch::jit::Module& module);

}  // namespace stepkeep::torchscript
