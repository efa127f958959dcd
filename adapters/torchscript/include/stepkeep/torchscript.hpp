#pragma once

// The TorchScript adapter. docs/torchscript.md is its manual.
//
// A torch::jit::Module is a handle. Everything here shares the ownership of the module behind it.

#include <torch/csrc/jit/api/module.h>

#include <memory>
#include <string>
#include <vector>

#include "stepkeep/checkpointer.hpp"
#include "stepkeep/libtorch/generators.hpp"
#include "stepkeep/libtorch/optimizer.hpp"
#include "stepkeep/libtorch/sampler.hpp"
#include "stepkeep/libtorch/scheduler.hpp"

namespace stepkeep::torchscript {

/// The parameters of `module` and its children, under the names that `module_state` gives them.
libtorch::TensorSource parameters_of(const torch::jit::Module& module);

/// The parameters and buffers, under the eager model's names. Its contract, "graph", has a digest
/// of each method as it is now.
///
/// Throws Error{unsupported} if the module shows no tensors, or hides some in packed parameters.
std::shared_ptr<Stateful> module_state(const torch::jit::Module& module);

/// Every other attribute, the training flags included, except those that `leave_out` names in
/// full, such as "encoder.cache". A restore gives the attributes new values and new tensors.
///
/// Throws Error{unsupported}, with its name, for an attribute whose type cannot be stored.
std::shared_ptr<Stateful> attributes_state(const torch::jit::Module& module,
                                           std::vector<std::string> leave_out = {});

/// For `Checkpointer::track_writer`: puts an archive that `torch::jit::load` opens into each
/// checkpoint. No restore loads it. A failed write is thrown as Error{io}.
FileWriter archive_writer(const torch::jit::Module& module, std::string file_name = "model.pt");
/// With the `extra_files` that `torch::jit::load` has given, which a module does not hold.
FileWriter archive_writer(const torch::jit::Module& module, std::string file_name,
                          torch::jit::ExtraFilesMap extra_files);

/// Tracks `module` as "model" and "attributes", and torch's default generators as "rng".
inline void track(Checkpointer& checkpoints, const torch::jit::Module& module) {
  const auto weights = module_state(module);
  const auto attributes = attributes_state(module);
  checkpoints.track("model", weights);
  checkpoints.track("attributes", attributes);
  checkpoints.track("rng", libtorch::generator_state());
}

/// Also tracks "optimizer", which must outlive every later save and restore.
inline void track(Checkpointer& checkpoints, const torch::jit::Module& module,
                  torch::optim::Optimizer& optimizer) {
  track(checkpoints, module);
  checkpoints.track("optimizer", libtorch::optimizer_state(optimizer, parameters_of(module)));
}

/// Also tracks "scheduler", which must live as long.
template <class Scheduler>
void track(Checkpointer& checkpoints, const torch::jit::Module& module,
           torch::optim::Optimizer& optimizer, Scheduler& scheduler) {
  track(checkpoints, module, optimizer);
  checkpoints.track("scheduler", libtorch::scheduler_state(scheduler));
}

}  // namespace stepkeep::torchscript
