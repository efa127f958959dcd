#pragma once

#include <ATen/core/Generator.h>

#include <map>
#include <memory>
#include <string>

#include "stepkeep/stateful.hpp"

namespace stepkeep::libtorch {

/// The default generators of the CPU and of each accelerator device in use: "cpu", "cuda:0" and so
/// on. A restore gives them to as many devices in use, or else to those with the saved names. A
/// machine without an accelerator ignores those of devices.
std::shared_ptr<Stateful> generator_state();

/// Generators of your own, by name.
std::shared_ptr<Stateful> generator_state(std::map<std::string, at::Generator> generators);

}  // namespace stepkeep::libtorch
