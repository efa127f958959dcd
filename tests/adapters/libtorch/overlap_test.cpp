#include "support.hpp"

namespace stepkeep::test {
namespace {

class TorchOverlap : public WithTorch {
 protected:
  torch::nn::BatchNorm1d model{4};
  torch::optim::Adam optimizer{model->parameters()};
  Checkpointer checkpoints{{.dir = dir, .at_steps = {1}, .mode = Mode::overlap, .quiet = true}};

  void SetUp() override {
    libtorch::track(checkpoints, model, optimizer);
    checkpoints.on_train_begin();
    train(1);
  }

  void train(Step step) {
    optimizer.zero_grad();
    model->forward(torch::randn({8, 4})).pow(3).sum().backward();
    checkpoints.on_before_optimizer_step();
    optimizer.step();
    checkpoints.on_step_end(step);
  }
};

TEST_F(TorchOverlap, TheNextStepLeavesNoTraceInTheCheckpoint) {
  const auto weights = weights_of(*model);
  const auto& mean = model->running_mean;
  const auto saved_mean = mean.clone();
  train(2);
  ASSERT_FALSE(same_bits(mean, saved_mean));
  checkpoints.restore(1);
  EXPECT_TRUE(same_bits(weights_of(*model), weights));
  EXPECT_TRUE(same_bits(mean, saved_mean));
}

TEST_F(TorchOverlap, AParameterChangedBeforeTheFenceFailsTheSave) {
  {
    const torch::NoGradGuard no_grad;
    model->parameters()[0].clamp_(-0.1, 0.1);
  }
  EXPECT_ERROR((train(2), checkpoints.wait()), invalid_use, "'weight'", "mode=async");
  EXPECT_THAT(steps_in(checkpoints), ::testing::IsEmpty());
}

}  // namespace
}  // namespace stepkeep::test
