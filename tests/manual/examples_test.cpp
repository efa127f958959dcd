// The manual's C++ examples. test_examples.py checks that the manual quotes them as they are.

#include <torch/data/dataloader.h>
#include <torch/data/datasets/tensor.h>
#include <torch/serialize.h>

#include <stepkeep/libtorch.hpp>

#include "support/basics.hpp"

namespace stepkeep::test {
namespace {

/// The examples have relative paths.
class Manual : public InScratchFolder {
 protected:
  Manual() { fs::current_path(root); }
  ~Manual() override { fs::current_path(root.parent_path()); }
};

torch::Tensor train_until(Step last_step) {
  torch::manual_seed(0);
  const auto data = torch::randn({320, 8});
  torch::nn::Linear model(8, 1);
  torch::optim::Adam optimizer(model->parameters());
  torch::optim::StepLR scheduler(optimizer, 40);

  stepkeep::libtorch::Sampler sampler({.size = data.size(0), .batch_size = 32});
  stepkeep::Checkpointer checkpoints({.dir = "runs/lm", .every_steps = 50, .keep_last = 3});
  stepkeep::libtorch::track(checkpoints, model, optimizer, scheduler);
  checkpoints.track("sampler", sampler);

  for (auto step = checkpoints.on_train_begin().step + 1; step <= last_step; ++step) {
    optimizer.zero_grad();
    model(data.index_select(0, sampler.next())).square().mean().backward();
    checkpoints.on_before_optimizer_step();
    optimizer.step();
    scheduler.step();
    if (checkpoints.on_step_end(step).stop) break;
  }
  checkpoints.on_train_end();
  return model->weight;
}

TEST_F(Manual, TheLibTorchLoopResumesExactly) {
  const auto unbroken = train_until(70);
  fs::remove_all("runs");
  EXPECT_FALSE(train_until(33).equal(unbroken));
  EXPECT_TRUE(train_until(70).equal(unbroken));
}

/// Adds the first example of each batch to `seen`, until that has `count`.
void iterate(std::vector<std::int64_t>& seen, std::size_t count) {
  const torch::data::datasets::TensorDataset dataset(torch::arange(96));
  libtorch::Sampler sampler({.size = 96, .batch_size = 32});
  Checkpointer checkpoints({.dir = "runs/loader", .every_steps = 4, .quiet = true});
  checkpoints.track("sampler", sampler);
  const auto train_on = [&](const auto& batch) {
    if (seen.size() == count) throw std::range_error("a crash");
    seen.push_back(batch.front().data.template item<std::int64_t>());
  };

  auto loader = torch::data::make_data_loader(dataset, sampler.feed(), 32);
  const auto start = checkpoints.on_train_begin();
  auto step = start.step;
  for (auto epoch = start.epoch; epoch < 10; ++epoch) {
    for (auto& batch : sampler.batches(*loader, epoch)) {
      train_on(batch);
      if (checkpoints.on_step_end(++step).stop) return;
    }
    if (checkpoints.on_epoch_end().stop) return;
  }
}

TEST_F(Manual, TheLoaderResumesInMidEpoch) {
  std::vector<std::int64_t> unbroken;
  iterate(unbroken, 30);
  fs::remove_all("runs");
  std::vector<std::int64_t> resumed;
  EXPECT_THROW(iterate(resumed, 4), std::range_error);
  iterate(resumed, 30);
  EXPECT_EQ(resumed, unbroken);
}

TEST_F(Manual, TakeOverLoadsTheOldFiles) {
  torch::nn::Linear old(8, 1);
  torch::save(old, "model.pt");
  torch::save(torch::optim::Adam(old->parameters()), "optimizer.pt");
  torch::nn::Linear model(8, 1);
  torch::optim::Adam optimizer(model->parameters());
  Checkpointer checkpoints({.dir = dir, .quiet = true});

  stepkeep::libtorch::track(checkpoints, model, optimizer);
  stepkeep::libtorch::take_over(checkpoints, /*step=*/4000, /*epoch=*/3, [&] {
    torch::load(model, "model.pt");
    torch::load(optimizer, "optimizer.pt");
  });
  EXPECT_EQ(checkpoints.on_train_begin().step, 4000);
  EXPECT_TRUE(model->weight.equal(old->weight));
}

}  // namespace
}  // namespace stepkeep::test
