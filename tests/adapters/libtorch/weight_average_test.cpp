#include "support.hpp"

namespace stepkeep::test {
namespace {

using libtorch::WeightAverage;
using libtorch::WeightAverageOptions;

/// A model whose weights and buffer equal the step.
struct Averaged {
  std::shared_ptr<Bag> model;
  WeightAverage average;
  Checkpointer checkpoints;
  CallbackList callbacks;

  Averaged(const fs::path& dir, WeightAverageOptions options, torch::Dtype dtype = torch::kFloat)
      : model(std::make_shared<Bag>(libtorch::NamedTensors{{"w", torch::zeros({2}, dtype)}},
                                    libtorch::NamedTensors{{"seen", torch::zeros({1})}})),
        average(libtorch::parameters_of(model), libtorch::buffers_of(model), std::move(options)),
        checkpoints({.dir = dir, .every_steps = 3, .mode = Mode::overlap, .quiet = true}) {
    libtorch::track(checkpoints, model);
    callbacks.add(checkpoints);
    callbacks.add(average);
  }

  /// Reports each step twice, as a loop over micro-batches does.
  Averaged& train_to(Step last) {
    for (auto step = callbacks.on_train_begin().step + 1; step <= last; ++step) {
      callbacks.on_step_end(step - 1);
      callbacks.on_before_optimizer_step();
      model->parameters()[0].detach().add_(1);
      model->buffers()[0].add_(1);
      callbacks.on_step_end(step);
    }
    callbacks.on_failure();
    return *this;
  }

  [[nodiscard]] const torch::Tensor& mean() const { return average.tensors()[0].second; }
};

using TorchWeightAverage = WithTorch;

TEST_F(TorchWeightAverage, ResumesExactly) {
  for (const auto& options :
       {WeightAverageOptions{.decay = 0.9},
        WeightAverageOptions{.decay = {}, .every_steps = 2, .first_step = 5}}) {
    fs::remove_all(root / "unbroken");
    fs::remove_all(dir);
    Averaged unbroken(root / "unbroken", options);
    for (const Step killed_at : {4, 11}) Averaged(dir, options).train_to(killed_at);
    Averaged resumed(dir, options);
    EXPECT_TRUE(same_bits(resumed.train_to(20).mean(), unbroken.train_to(20).mean()));
    EXPECT_EQ(resumed.average.updates(), options.decay ? 20 : 8);
  }
  EXPECT_ERROR(Averaged(dir, {.decay = 0.5}).train_to(21), contract_mismatch, "average.decay");
}

TEST_F(TorchWeightAverage, AveragesParametersAndCopiesBuffers) {
  Averaged equal(root / "equal", {.decay = {}, .every_steps = 2, .first_step = 3});
  EXPECT_EQ(equal.train_to(9).mean()[0].item<float>(), (4 + 6 + 8) / 3);
  EXPECT_EQ(equal.average.tensors()[1].second.item<float>(), 8);
  Averaged halving(root / "halving", {.decay = 0.5});
  EXPECT_EQ(halving.train_to(3).mean()[0].item<float>(), 2.25);
  Averaged narrow(dir, {.decay = 0.999}, torch::kBFloat16);
  EXPECT_NEAR(narrow.train_to(2).mean()[0].item<float>(), 1.001, 1e-6);
}

TEST_F(TorchWeightAverage, LendsItsWeightsToTheModelAndLoadsIntoIt) {
  Averaged run(dir, {.decay = 0.5});
  const auto weight = run.train_to(3).model->parameters()[0];
  const auto evaluate_and_fail = [&] {
    EXPECT_EQ(weight[0].item<float>(), 2.25);
    throw Error(ErrorCode::io, "no data");
  };
  EXPECT_ERROR(run.average.with_average(3, evaluate_and_fail), io, "no data");
  EXPECT_EQ(weight[0].item<float>(), 3);
  run.checkpoints.load_weights("latest", {.from_item = "average"});
  EXPECT_EQ(weight[0].item<float>(), 2.25);
}

TEST_F(TorchWeightAverage, SavesTheWeightsThatItHasLent) {
  Averaged early(root / "early", {.decay = 0.5, .first_step = 100});
  const auto live = early.train_to(3).model->parameters()[0];
  live.detach().fill_(7);
  early.checkpoints.load_weights("latest", {.from_item = "average"});
  EXPECT_EQ(live[0].item<float>(), 3);

  Averaged run(dir, {.decay = 0.5});
  const auto weight = run.train_to(3).model->parameters()[0];
  weight.detach().fill_(4);
  float lent = 0;
  run.average.with_average(4, [&] { lent = weight[0].item<float>(); });
  run.average.on_step_end(4);
  EXPECT_EQ(lent, 3.125);
  EXPECT_EQ(run.mean()[0].item<float>(), lent);
}

}  // namespace
}  // namespace stepkeep::test
