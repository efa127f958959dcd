#include "support.hpp"

namespace stepkeep::test {
namespace {

using libtorch::NamedTensors;
using ::testing::ElementsAre;
using torch::nn::Linear;
using TorchModule = WithTorch;

TEST_F(TorchModule, HoldersPointersAndReferencesAreAlike) {
  const Linear holder(3, 2);
  const auto pointer = Linear(3, 2).ptr();
  torch::nn::LinearImpl object(3, 2);
  save(holder);
  restore(pointer);
  restore(object);
  EXPECT_TRUE(same_bits(weights_of(*pointer), weights_of(*holder)));
  EXPECT_TRUE(same_bits(weights_of(object), weights_of(*holder)));
}

TEST_F(TorchModule, ALayerWithoutBiasHasOnlyAWeight) {
  const Linear layer(torch::nn::LinearOptions(3, 2).bias(false));
  EXPECT_THAT(libtorch::module_state(layer)->capture().tensors,
              ElementsAre(::testing::Field(&Tensor::name, "weight")));
}

TEST_F(TorchModule, AnEmptyHolderAndAModuleWithoutTensorsAreRefused) {
  const Linear empty(nullptr);
  Bag nothing({});
  EXPECT_ERROR(save(empty), invalid_use, "null");
  EXPECT_ERROR(save(nothing), unsupported, "no tensors", "register_module");
}

TEST_F(TorchModule, AWeightOfAnotherShapeIsRefusedAndNothingChanges) {
  Bag saved({{"bias", torch::randn({32})}, {"weight", torch::randn({1, 64})}});
  save(saved);
  const Linear live(64, 32);
  const auto before = weights_of(*live);
  EXPECT_ERROR(restore(live), state_mismatch, "weight", "[1, 64]", "[32, 64]");
  EXPECT_TRUE(same_bits(weights_of(*live), before));
}

TEST_F(TorchModule, BatchNormKeepsItsStatisticsAndItsCounter) {
  torch::nn::BatchNorm1d saved(3);
  for (int i = 0; i < 4; ++i) saved(torch::randn({8, 3}));
  save(saved);
  const torch::nn::BatchNorm1d live(3);
  restore(live);
  EXPECT_TRUE(same_bits(live->running_mean, saved->running_mean));
  EXPECT_TRUE(same_bits(live->running_var, saved->running_var));
  EXPECT_EQ(live->num_batches_tracked.item<std::int64_t>(), 4);
}

TEST_F(TorchModule, TiedWeightsAreStoredOnceAndFillTiedAndUntiedModels) {
  const auto table = torch::randn({100, 100});
  Bag saved({{"embedding", table}, {"head", table}});
  save(saved);
  EXPECT_LT(fs::file_size(saved_file("model.safetensors")), 2 * table.nbytes());

  const auto shared = torch::zeros_like(table);
  Bag tied({{"embedding", shared}, {"head", shared}});
  Bag untied({{"embedding", torch::zeros_like(table)}, {"head", torch::zeros_like(table)}});
  restore(tied);
  restore(untied);
  EXPECT_TRUE(tied.parameters()[0].is_same(tied.parameters()[1]));
  EXPECT_TRUE(same_bits(weights_of(tied), weights_of(saved)));
  EXPECT_TRUE(same_bits(weights_of(untied), weights_of(saved)));
}

TEST_F(TorchModule, TrainableOnlyLeavesOutFrozenParametersAndKeepsBuffers) {
  const auto make = [](float value) {
    auto model = std::make_shared<Bag>(
        NamedTensors{{"frozen", torch::zeros({1})}, {"tuned", torch::full({1}, value)}},
        NamedTensors{{"mean", torch::full({1}, value)}});
    model->parameters()[0].requires_grad_(false);
    return model;
  };
  const auto live = make(0);
  for (const auto& model : {make(1), live}) {
    Checkpointer checkpoints({.dir = dir, .trainable_only = true, .quiet = true});
    libtorch::track(checkpoints, model);
    if (checkpoints.on_train_begin().step == 0) checkpoints.on_step_end(1);
    checkpoints.on_train_end();
  }
  EXPECT_TRUE(same_bits(weights_of(*live), torch::tensor({0.0F, 1.0F})));
  EXPECT_EQ(live->buffers()[0].item<float>(), 1);
  EXPECT_THAT(read_file(saved_file("model.safetensors")),
              ::testing::Not(::testing::HasSubstr("frozen")));
}

TEST_F(TorchModule, InfinityIsHealthyInAMaskButNotInAWeight) {
  constexpr auto infinity = std::numeric_limits<float>::infinity();
  const auto weight = torch::ones({2});
  Bag model({{"weight", weight}}, {{"mask", torch::full({2}, -infinity)}});
  Checkpointer checkpoints({.dir = dir, .on_nan = OnNan::flag, .quiet = true});
  libtorch::track(checkpoints, model);
  checkpoints.save(1);
  weight.detach().fill_(infinity);
  checkpoints.save(2);
  checkpoints.wait();
  EXPECT_EQ(checkpoints.list().at(0).unhealthy, "");
  EXPECT_THAT(checkpoints.list().at(1).unhealthy, ::testing::HasSubstr("weight"));
}

TEST_F(TorchModule, ABackgroundSaveHoldsTheValuesAtTheCall) {
  const auto weight = torch::ones({1 << 22});
  Bag model({{"weight", weight}});
  auto checkpoints = open();
  libtorch::track(checkpoints, model);
  checkpoints.save(1);
  weight.detach().fill_(2);
  checkpoints.wait();

  Bag copy({{"weight", torch::zeros_like(weight)}});
  restore(copy);
  EXPECT_TRUE(same_bits(weights_of(copy), torch::ones_like(weight)));
}

TEST_F(TorchModule, AStorageReplacedBetweenSavesIsFollowed) {
  const auto weight = torch::ones({4});
  Bag model({{"weight", weight}});
  auto checkpoints = open();
  libtorch::track(checkpoints, model);
  checkpoints.save(1);
  weight.set_data(torch::full({4}, 2.0));
  checkpoints.save(2);
  checkpoints.wait();

  Bag copy({{"weight", torch::zeros({4})}});
  restore(copy);
  EXPECT_TRUE(same_bits(weights_of(copy), torch::full({4}, 2.0)));
}

TEST_F(TorchModule, WeightsSavedThroughAWrapperLoadWithTheSuggestedMapping) {
  torch::nn::Module wrapper;
  wrapper.register_module("module", Linear(3, 2));
  save(wrapper);

  const Linear live(3, 2);
  Checkpointer checkpoints({.dir = root / "other", .quiet = true});
  libtorch::track(checkpoints, live);
  const auto file = saved_file("model.safetensors");
  EXPECT_ERROR(checkpoints.load_weights(file), state_mismatch, "module.", "rename");
  checkpoints.load_weights(file, {.rename = {{"module.", ""}}});
  EXPECT_TRUE(same_bits(weights_of(*live), weights_of(wrapper)));
}

TEST_F(TorchModule, AWarmStartTakesTheBodyAndKeepsANewHead) {
  const auto body = torch::randn({4});
  Bag pretrained({{"body", body}, {"head", torch::randn({10})}});
  save(pretrained);

  Bag live({{"body", torch::zeros({4})}, {"head", torch::ones({2})}});
  Checkpointer checkpoints({.dir = root / "other", .quiet = true});
  libtorch::track(checkpoints, live);
  const auto report = checkpoints.load_weights(dir, {.exclude = {"head"}});
  EXPECT_THAT(report.missing, ElementsAre("head"));
  EXPECT_TRUE(same_bits(weights_of(live), torch::cat({body, torch::ones({2})})));
  EXPECT_EQ(checkpoints.on_train_begin().step, 0);
}

}  // namespace
}  // namespace stepkeep::test
