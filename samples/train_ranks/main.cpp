// Trains a small network with dropout on several ranks:
//
//     torchrun --standalone --nproc-per-node 2 --max-restarts 3 --no-python train_ranks ...
//
// Kill a rank at any moment: the restarted job ends with the weights of an unbroken one.

#include <ATen/Parallel.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include <iostream>
#include <stepkeep/libtorch.hpp>

#include "arguments.hpp"
#include "exchange.hpp"
#include "sha256.hpp"

namespace {

constexpr std::int64_t examples = 600;
constexpr std::int64_t features = 8;
constexpr std::int64_t batch_size = 24;  // Of all ranks together.

struct Network : torch::nn::Module {
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(features, 32));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(32, 1));

  /// Its share of the whole batch's mean, in learning the sine of a row's sum.
  torch::Tensor loss(const torch::Tensor& rows) {
    const auto guess = head(torch::dropout(hidden(rows).relu(), 0.1, is_training()));
    return (guess.squeeze(1) - rows.sum(1).sin()).square().sum() / batch_size;
  }
};

std::string weights_sha256(const Network& model) {
  std::vector<torch::Tensor> parts;
  for (const auto& parameter : model.parameters()) parts.push_back(parameter.detach().flatten());
  const auto weights = torch::cat(parts);
  return sha256(weights.data_ptr(), weights.nbytes());
}

void train(const Arguments& arguments) {
  const auto world = stepkeep::libtorch::launcher_world();
  at::set_num_threads(1);
  torch::manual_seed(0);  // The same data and first weights on every rank,
  const auto data = torch::randn({examples, features});
  Network model;
  torch::manual_seed(1 + world.rank);  // and other dropout on each.
  torch::optim::AdamW optimizer(model.parameters(), torch::optim::AdamWOptions(3e-3));
  stepkeep::libtorch::Sampler sampler(
      {.size = examples, .batch_size = batch_size, .rank = world.rank, .ranks = world.size});
  Exchange exchange(world);

  stepkeep::Checkpointer checkpoints(arguments.settings);
  checkpoints.join(world);
  stepkeep::libtorch::track(checkpoints, model, optimizer);
  checkpoints.track("sampler", sampler);

  auto step = checkpoints.on_train_begin().step;
  std::cout << "starting after step " << step << '\n' << std::flush;
  for (bool stop = false; !stop && step < arguments.steps;) {
    optimizer.zero_grad();
    model.loss(data.index_select(0, sampler.next())).backward();
    for (const auto& parameter : model.parameters()) {
      parameter.mutable_grad() = exchange.sum(parameter.grad().contiguous());
    }
    checkpoints.on_before_optimizer_step();
    optimizer.step();
    stop = checkpoints.on_step_end(++step).stop;
  }
  checkpoints.on_train_end();

  std::cout << "step " << step << " weights " << weights_sha256(model) << '\n' << std::flush;
}

}  // namespace

int main(int argc, char** argv) try {
  train(parse_arguments(argc, argv, "Trains a small network on the ranks that torchrun starts.", {},
                        {.every_steps = 25, .signals = {"SIGTERM"}, .keep_last = 3}));
  return 0;
} catch (const std::exception& error) {
  std::cerr << "train_ranks: " << error.what() << '\n';
  return 1;
}
