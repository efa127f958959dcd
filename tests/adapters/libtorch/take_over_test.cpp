#include <torch/serialize.h>

#include "support.hpp"

namespace stepkeep::test {
namespace {

struct Training {
  explicit Training(int seed) : model((torch::manual_seed(seed), torch::nn::Linear(3, 2))) {}

  void train(int steps) {
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      model(torch::ones(3)).square().sum().backward();
      optimizer.step();
    }
  }
  void load(const fs::path& folder) {
    torch::load(model, folder / "model.pt");
    torch::load(optimizer, folder / "optimizer.pt");
  }

  torch::nn::Linear model;
  optim::Adam optimizer{model->parameters(), 0.1};
};

using TakeOver = WithTorch;

TEST_F(TakeOver, TheFilesOfTorchSaveGoOnAsTheirOwnLoadWould) {
  Training old(1);
  old.train(3);
  torch::save(old.model, root / "model.pt");
  torch::save(old.optimizer, root / "optimizer.pt");
  Training stock(2);
  stock.load(root);

  for (const Step step : {3, 4}) {
    Training ours(3);
    Checkpointer checkpoints({.dir = dir, .quiet = true});
    libtorch::track(checkpoints, ours.model, ours.optimizer);
    libtorch::take_over(checkpoints, 3, 1, [&] { ours.load(root); });
    const auto start = checkpoints.on_train_begin();
    EXPECT_EQ(start.step, step);
    EXPECT_EQ(start.epoch, 1);
    ours.train(1);
    stock.train(1);
    checkpoints.on_step_end(step + 1);
    checkpoints.on_train_end();
    EXPECT_TRUE(ours.model->weight.equal(stock.model->weight));
  }
}

}  // namespace
}  // namespace stepkeep::test
