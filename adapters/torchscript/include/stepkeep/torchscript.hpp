#pragma once

// The TorchScript adapter. docs/start/torchscript.md is its manual.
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

/// An item that holds the parameters and buffers, under the names of the eager model's state dict.
/// So an eager model can load it.
///
/// Its contract, "graph", has a digest of each method and forward hook, taken by this call. A
/// resume with changed code is thus refused, unless `accept_changes` names "model.graph", or a
/// submodule as in "model.graph.body". Scripting the same code again is no change. Renaming a
/// variable is one, and another version of torch may be. `load_weights` does not compare graphs.
///
/// Throws Error{unsupported} if the module has no tensors, as a frozen one may not, or has packed
/// (quantized) weights.
std::shared_ptr<Stateful> module_state(const torch::jit::Module& module);

/// An item that holds every attribute other than parameters and buffers, including the training
/// flags. `leave_out` takes the full names of attributes not to save, such as "encoder.cache".
///
/// A restore replaces each attribute. Lists and dicts get their saved length, and tensors are new
/// ones, without autograd history. An eager model's checkpoint has no such item, so restore one
/// with `{.skip = {{"attributes"}}}`.
///
/// Throws Error{unsupported}, with its name, for an attribute whose declared type cannot be stored,
/// such as Any, Future or a C++ class.
std::shared_ptr<Stateful> attributes_state(const torch::jit::Module& module,
                                           std::vector<std::string> leave_out = {});

/// Puts an archive that `torch::jit::load` opens into each checkpoint, ready to deploy:
///
///     checkpoints.track_writer("archive", archive_writer(module));
///
/// No restore loads it. It is a second copy of the weights, written while training waits, so `skip`
/// it in saves that need none. A failed write is thrown as Error{io}.
///
/// A module does not keep the extra files of its archive, so pass the ones that `torch::jit::load`
/// gave you.
FileWriter archive_writer(const torch::jit::Module& module, std::string file_name = "model.pt",
                          torch::jit::ExtraFilesMap extra_files = {});

/// Tracks `module_state` as "model", `attributes_state` as "attributes", and torch's default
/// generators as "rng". For an exact resume, also turn the graph optimizer off on the training
/// thread, with `torch::jit::GraphOptimizerEnabledGuard exact(false)`.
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
