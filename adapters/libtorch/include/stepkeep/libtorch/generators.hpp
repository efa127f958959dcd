#pragma once

#include <ATen/core/Generator.h>

#include <map>
#include <memory>
#include <string>

#include "stepkeep/stateful.hpp"

namespace stepkeep::libtorch {

/// torch's default random generators: that of the CPU, and that of each accelerator device in use,
/// under the names "cpu", "cuda:0" and so on. Each rank saves its own.
///
/// If as many devices are in use at the restore, they get the saved states, even if their numbers
/// differ. Otherwise each state goes to the device with its saved name. A machine without an
/// accelerator restores only the CPU's.
std::shared_ptr<Stateful> generator_state();

/// Generators of your own, by name, as in `generator_state({{"noise", generator}})`.
std::shared_ptr<Stateful> generator_state(std::map<std::string, at::Generator> generators);

}  // namespace stepkeep::libtorch
