// Checkpoints move between the C interface and LibTorch.

#include <torch/nn/modules/linear.h>

#include "adapters/c/runtime.hpp"
#include "stepkeep/libtorch.hpp"

namespace stepkeep::test {
namespace {

using ::testing::ElementsAre;

class CAndLibTorch : public InScratchFolder {
 protected:
  torch::nn::Linear layer{2, 1};
  Runtime runtime;
  Checkpointer checkpoints{{.dir = dir, .mode = Mode::sync, .quiet = true}};

  CAndLibTorch() { checkpoints.track("model", libtorch::module_state(layer)); }
};

TEST_F(CAndLibTorch, CheckpointFromCRestoresIntoAModule) {
  runtime.arrays = {{"weight", {2, 3}}, {"bias", {5}}};
  runtime.shapes["weight"] = {1, 2};
  ok(stepkeep_save(runtime.open(dir).get(), 7, nullptr, nullptr));
  EXPECT_EQ(checkpoints.on_train_begin().step, 7);
  EXPECT_EQ(layer(torch::tensor({10.0F, 100.0F})).item<float>(), 325);
}

TEST_F(CAndLibTorch, CheckpointFromAModuleRestoresIntoC) {
  layer->weight.data().copy_(torch::tensor({{2.0F, 3.0F}}));
  layer->bias.data().fill_(5);
  checkpoints.save(7);
  auto start = sized<stepkeep_start>();
  ok(stepkeep_restore(runtime.open(dir).get(), "latest", nullptr, &start));
  EXPECT_EQ(start.step, 7);
  EXPECT_THAT(runtime.arrays["weight"], ElementsAre(2, 3));
  EXPECT_THAT(runtime.arrays["bias"], ElementsAre(5));
}

}  // namespace
}  // namespace stepkeep::test
