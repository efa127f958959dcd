#pragma once

// Inline, because torch/nn/module.h is slow to compile and whoever has a module has paid for it.

#include <torch/nn/module.h>

#include <concepts>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "stepkeep/error.hpp"
#include "stepkeep/libtorch/tensor.hpp"

namespace stepkeep::libtorch {

/// Lets the functions here take a module holder, a shared_ptr or a reference. It shares the
/// ownership of the first two. A module given by reference must outlive every later save and
/// restore.
class ModuleRef {
 public:
  ModuleRef(torch::nn::Module& module) : module_(&module, [](const torch::nn::Module*) {}) {}

  template <std::derived_from<torch::nn::Module> Module>
  ModuleRef(std::shared_ptr<Module> module) : module_(std::move(module)) {
    if (!module_) throw Error(ErrorCode::invalid_use, "the module is null; build it first");
  }

  template <class Module>
  ModuleRef(const torch::nn::ModuleHolder<Module>& holder)
      : ModuleRef(holder.is_empty() ? nullptr : holder.ptr()) {}

  const torch::nn::Module* operator->() const { return module_.get(); }

 private:
  std::shared_ptr<const torch::nn::Module> module_;
};

/// The parameters of `module`, under the names that `module_state` gives them.
inline TensorSource parameters_of(const ModuleRef& module) {
  return [module] { return module->named_parameters().pairs(); };
}

/// The parameters of several modules, as "<name>.<parameter>", for one optimizer that trains them
/// all: `parameters_of({{"encoder", encoder}, {"head", head}})`.
inline TensorSource parameters_of(std::vector<std::pair<std::string, ModuleRef>> modules) {
  return [modules = std::move(modules)] {
    NamedTensors parameters;
    for (const auto& [name, module] : modules) {
      for (const auto& parameter : module->named_parameters()) {
        parameters.emplace_back(name + "." + parameter.key(), parameter.value());
      }
    }
    return parameters;
  };
}

/// The buffers of `module`, under the names that `module_state` gives them.
inline TensorSource buffers_of(const ModuleRef& module) {
  return [module] { return module->named_buffers().pairs(); };
}

/// An item that holds the registered parameters and buffers of `module` and its children. A restore
/// fills them in place, so tied weights and optimizers keep working. Gradients and the train or
/// eval mode are not saved. The default generators come along as "rng".
///
/// Tracking it throws Error{unsupported} for a sparse, quantized, nested, meta, complex32 or
/// complex128 tensor.
inline std::shared_ptr<Stateful> module_state(const ModuleRef& module) {
  return weights_state(parameters_of(module), buffers_of(module));
}

}  // namespace stepkeep::libtorch
