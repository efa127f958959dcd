#pragma once

#include <string>

#include "stepkeep/torchscript.hpp"
#include "support/basics.hpp"
#include "torch_headers.hpp"

namespace stepkeep::test {

using torch::jit::Module;

/// A module with a parameter "weight", a training flag, and a `forward` that returns `result`.
inline Module layer(const std::string& result = "x * self.weight",
                    const std::string& class_name = "Layer") {
  Module module(class_name);
  module.register_parameter("weight", torch::randn(3).requires_grad_(), /*is_buffer=*/false);
  module.register_attribute("training", c10::BoolType::get(), true);
  module.define("def forward(self, x):\n  return " + result + "\n");
  return module;
}

/// A module around the child "inner", with a buffer "total" and an int "calls" that it changes.
inline Module network(const Module& inner = layer()) {
  Module module("Network");
  module.register_buffer("total", torch::zeros(3));
  module.register_attribute("training", c10::BoolType::get(), true);
  module.register_attribute("calls", c10::IntType::get(), 0);
  module.register_module("inner", inner);
  module.define(R"(
def forward(self, x):
  self.calls += 1
  self.total = self.total + x
  return torch.dropout(self.inner.forward(x + self.total / self.calls), 0.3, self.training)
)");
  return module;
}

inline torch::Tensor weight_of(const Module& network) {
  return network.attr("inner").toModule().attr("weight").toTensor();
}

class WithScripts : public InScratchFolder {
 protected:
  WithScripts() { torch::manual_seed(1); }

  template <class... Objects>
  Checkpointer tracking(const Module& module, Objects&... objects) const {
    Checkpointer checkpoints(settings);
    torchscript::track(checkpoints, module, objects...);
    return checkpoints;
  }

  static fs::path save(Checkpointer checkpoints) {
    auto path = checkpoints.save(1);
    checkpoints.wait();
    return path;
  }

  Settings settings{.dir = dir, .quiet = true};
};

}  // namespace stepkeep::test
