#pragma once

#include <ATen/core/Generator.h>

#include <map>
#include <memory>
#include <string>

#include "stepkeep/stateful.hpp"

namespace stepkeep::libtorch {

/// The default generators of the CPU and of every accelerator device: "cpu", "cuda:0" and so on.
/// A machine without an accelerator ignores those of devices; any other count is a mismatch.
std::shared_ptr<Stateful> generator_state();

/// Generators of your own, by name.
std::shared_ptr<Stateful> generator_state(std::map<std::string, at::Generator> generators);

}  // namespace stepkeep::libtorch
