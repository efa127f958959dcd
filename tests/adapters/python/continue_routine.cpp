// The model of old_routines.py in C++. `continue_routine DIR STEP CONTRACT ARCHIVE [SKIP]...`
// trains up to STEP: a LibTorch module in DIR/libtorch, and the scripted one in DIR/torchscript.

#include <torch/csrc/jit/serialization/import.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/embedding.h>

#include <boost/json/parse.hpp>
#include <iostream>

#include "adapters/libtorch/examples.hpp"
#include "stepkeep/torchscript.hpp"

namespace stepkeep::test {
namespace {

namespace nn = torch::nn;

constexpr int words = 11;
constexpr int width = 6;

struct Model : nn::Module {
  Model() {
    register_module("head",
                    std::make_shared<Bag>(libtorch::NamedTensors{{"weight", tokens->weight}}));
  }
  torch::Tensor forward(const torch::Tensor& input) {
    return body->forward(tokens(input)).matmul(tokens->weight.t());
  }

  nn::Embedding tokens = register_module("tokens", nn::Embedding(words, width));
  nn::Sequential body =
      register_module("body", nn::Sequential(nn::Linear(width, width), nn::BatchNorm1d(width),
                                             nn::Dropout(), nn::Linear(width, width)));
};

torch::Tensor forward(Model& model, const torch::Tensor& input) { return model.forward(input); }
torch::Tensor forward(torch::jit::Module& model, const torch::Tensor& input) {
  return model.forward({input}).toTensor();
}

/// Matrices and vectors, in the model's order. The rates come from the checkpoint.
optim::AdamW make_optimizer(const auto& model) {
  std::vector<torch::Tensor> matrices;
  std::vector<torch::Tensor> vectors;
  for (const torch::Tensor& each : model.parameters()) {
    const bool is_tied = !matrices.empty() && each.is_same(matrices.front());
    if (!is_tied) (each.dim() == 2 ? matrices : vectors).push_back(each);
  }
  return optim::AdamW({optim::OptimizerParamGroup(matrices), optim::OptimizerParamGroup(vectors)});
}

template <class Module>
void continue_run(const std::filesystem::path& dir, Step last, const Json& contract, Module& model,
                  std::vector<std::string> skip) {
  torch::manual_seed(1);
  auto optimizer = make_optimizer(model);
  optim::StepLR scheduler(optimizer, /*step_size=*/3, /*gamma=*/0.5);
  Checkpointer checkpoints({.dir = dir, .total_steps = last, .quiet = true});
  if (!contract.is_null()) checkpoints.pin_contract(contract);
  if constexpr (std::is_same_v<Module, Model>) {
    libtorch::track(checkpoints, model, optimizer, scheduler);
  } else {
    torchscript::track(checkpoints, model, optimizer, scheduler);
    skip.emplace_back("attributes");
  }
  checkpoints.restore("latest", {.skip = skip});
  for (auto step = checkpoints.on_train_begin().step + 1; step <= last; ++step) {
    optimizer.zero_grad();
    forward(model, torch::randint(words, {8})).square().mean().backward();
    optimizer.step();
    scheduler.step();
    checkpoints.on_step_end(step);
  }
  checkpoints.on_train_end();
}

}  // namespace
}  // namespace stepkeep::test

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const std::filesystem::path dir = arguments.at(0);
  const auto last = std::stoll(arguments.at(1));
  const auto contract = boost::json::parse(arguments.at(2));
  const torch::jit::GraphOptimizerEnabledGuard exact(false);
  auto scripted = torch::jit::load(arguments.at(3));
  const std::vector skip(arguments.begin() + 4, arguments.end());
  stepkeep::test::Model model;
  stepkeep::test::continue_run(dir / "libtorch", last, contract, model, skip);
  stepkeep::test::continue_run(dir / "torchscript", last, contract, scripted, skip);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
