// Runs the weights that train.py has trained, without Python or TorchScript.
//
//     predict_exported runs/exported

#include <torch/nn/modules/linear.h>

#include <cstdio>
#include <stepkeep/checkpointer.hpp>
#include <stepkeep/libtorch/module.hpp>

namespace {

/// The layers have the names that they have in Python.
struct Network : torch::nn::Module {
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(1, 32));
  torch::nn::Linear output = register_module("output", torch::nn::Linear(32, 1));

  torch::Tensor forward(const torch::Tensor& inputs) { return output(hidden(inputs).tanh()); }
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: predict_exported RUN-OR-CHECKPOINT");
  Network model;
  stepkeep::Checkpointer checkpoints({.dir = argv[1]});
  checkpoints.track("model", stepkeep::libtorch::module_state(model));
  checkpoints.load_weights(argv[1]);  // It takes no lock, so training may go on meanwhile.

  const torch::NoGradGuard no_grad;
  for (const auto& value : model.forward(torch::linspace(-1, 1, 5).unsqueeze(1)).unbind()) {
    std::printf("%.6f\n", value.item<double>());
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
