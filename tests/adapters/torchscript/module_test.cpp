#include "stepkeep/libtorch.hpp"
#include "support.hpp"

namespace stepkeep::test {
namespace {

using ScriptedModule = WithScripts;
using ::testing::ElementsAre;

/// What `network` would be before scripting.
struct Eager : torch::nn::Module {
  torch::Tensor total = register_buffer("total", torch::randn(3));
  torch::Tensor weight = register_module("inner", std::make_shared<torch::nn::Module>())
                             ->register_parameter("weight", torch::randn(3));

  Checkpointer tracked(const Settings& settings) {
    Checkpointer checkpoints(settings);
    libtorch::track(checkpoints, *this);
    return checkpoints;
  }
};

struct Trainer {
  Module module = network();
  torch::optim::Adam optimizer{{weight_of(module)}, torch::optim::AdamOptions(0.1)};
  torch::optim::StepLR scheduler{optimizer, /*step_size=*/3, /*gamma=*/0.5};

  void train(int steps) {
    const torch::jit::GraphOptimizerEnabledGuard plain(false);
    for (int i = 0; i < steps; ++i) {
      optimizer.zero_grad();
      module.forward({torch::randn(3)}).toTensor().square().sum().backward();
      optimizer.step();
      scheduler.step();
    }
  }
};

TEST_F(ScriptedModule, ResumesExactlyWithItsOptimizerAndScheduler) {
  Trainer unbroken;
  unbroken.train(5);
  save(tracking(unbroken.module, unbroken.optimizer, unbroken.scheduler));
  unbroken.train(5);

  Trainer resumed;
  tracking(resumed.module, resumed.optimizer, resumed.scheduler).restore();
  resumed.train(5);
  EXPECT_TRUE(weight_of(resumed.module).equal(weight_of(unbroken.module)));
}

TEST_F(ScriptedModule, ItsWeightsGoIntoTheEagerModel) {
  auto module = network();
  module.register_attribute("cache", c10::TensorType::get(), torch::ones(2));
  const auto path = save(tracking(module));
  Eager restored;
  restored.tracked(settings).restore();
  EXPECT_TRUE(restored.weight.equal(weight_of(module)));
  Eager loaded;
  loaded.tracked(settings).load_weights(path);
  EXPECT_TRUE(loaded.weight.equal(weight_of(module)));
}

TEST_F(ScriptedModule, AnEagerCheckpointIsRestoredOnceTheAttributesAreSkipped) {
  Eager eager;
  save(eager.tracked(settings));
  const auto module = network();
  auto checkpoints = tracking(module);
  EXPECT_ERROR(checkpoints.restore(1), state_mismatch, "attributes", "skip");
  checkpoints.restore(1, {.skip = {{"attributes"}}});
  EXPECT_TRUE(weight_of(module).equal(eager.weight));
  EXPECT_TRUE(module.attr("total").toTensor().equal(eager.total));
}

TEST_F(ScriptedModule, ABufferThatTheEagerModelLacksIsNamedAndPassesOnceExcluded) {
  Eager eager;
  const auto path = save(eager.tracked(settings));
  auto module = network();
  module.register_buffer("mask", torch::ones(3));
  auto checkpoints = tracking(module);
  EXPECT_ERROR(checkpoints.load_weights(path), state_mismatch, "live but not saved: mask");
  EXPECT_FALSE(weight_of(module).equal(eager.weight));
  EXPECT_THAT(checkpoints.load_weights(path, {.exclude = {"mask"}}).missing, ElementsAre("mask"));
  EXPECT_TRUE(weight_of(module).equal(eager.weight));
}

TEST_F(ScriptedModule, TiedWeightsAreStoredOnceUnderTheEagerModelsFirstName) {
  const auto tied = [] {
    auto module = network();
    module.register_parameter("head", weight_of(module), /*is_buffer=*/false);
    return module;
  };
  const auto saved = tied();
  const auto file = read_file(save(tracking(saved)) / "model.safetensors");
  EXPECT_THAT(file, ::testing::HasSubstr(R"("head":{)"));
  EXPECT_THAT(file, ::testing::Not(::testing::HasSubstr(R"("inner.weight":{)")));
  const auto module = tied();
  tracking(module).restore();
  EXPECT_TRUE(weight_of(module).is_same(module.attr("head").toTensor()));
  EXPECT_TRUE(weight_of(module).equal(weight_of(saved)));
}

TEST_F(ScriptedModule, AnExportHoldsNoAttributes) {
  auto module = network();
  module.register_attribute("cache", c10::TensorType::get(), torch::ones(2));
  const auto folder = tracking(module).export_weights();
  EXPECT_FALSE(exists(folder / "attributes.safetensors"));
  EXPECT_THAT(read_file(folder / "model.safetensors"),
              ::testing::AllOf(::testing::HasSubstr("inner.weight"),
                               ::testing::Not(::testing::HasSubstr("cache"))));
}

TEST_F(ScriptedModule, AFrozenOneIsRefused) {
  auto module = layer();
  module.eval();
  EXPECT_ERROR(tracking(torch::jit::freeze(module)), unsupported, "shows no", "freeze");
}

}  // namespace
}  // namespace stepkeep::test
