#include <bit>
#include <cmath>

#include "cli/command.hpp"
#include "stepkeep/reader.hpp"

namespace stepkeep::test {
namespace {

using Average = Command;

/// Has a tensor of each kind that is averaged in its own way.
struct Mixed : Toy {
  std::int64_t count = 0;

  State capture() override {
    auto state = Toy::capture();
    state.tensors.push_back(
        {.name = "count", .dtype = DType::i64, .data = &count, .role = Role::buffer});
    return state;
  }
};

TEST_F(Average, SumsInFloat64TakesIntegersFromTheNewestAndKeepsTies) {
  Mixed model;
  auto& weights = model.add("weight", {100'000});
  model.tie("head", "weight");
  Checkpointer checkpoints({.dir = dir, .quiet = true});
  checkpoints.track("model", model);
  for (const float value : {0x1p25F, 1.F, -0x1p25F}) {  // In float32, the 1 would be lost.
    std::ranges::fill(weights, value);
    weights.back() = static_cast<float>(++model.count);
    checkpoints.save(model.count);
  }
  checkpoints.wait();

  EXPECT_EQ(dump_json(json_of({"average", "run", "latest", "1", "2", "--to", "mean"}).at("steps")),
            "[1,2,3]");
  model.count = 0;
  checkpoints.load_weights(root / "mean");
  EXPECT_EQ(weights.front(), 1.F / 3);
  EXPECT_EQ(weights.back(), 2);
  EXPECT_EQ(model.count, 3);
  const auto tied =
      Reader(root / "mean").open().read("model", {.names = {{"weight", "head"}}}).tensors;
  EXPECT_EQ(tied[0].access, tied[1].access);
}

TEST_F(Average, GivesTheMeanOfValuesWhoseSumOverflows) {
  std::vector<double> weights{0x1p1023, 1};
  Checkpointer checkpoints({.dir = dir, .quiet = true});
  checkpoints.track("model", weights);
  checkpoints.save(1);
  weights = {0x1.8p1023, 2};
  checkpoints.save(2);
  checkpoints.wait();
  json_of({"average", "run", "1", "2", "--to", "mean"});
  checkpoints.load_weights(root / "mean");
  EXPECT_THAT(weights, ElementsAre(0x1.4p1023, 1.5));
}

TEST_F(Average, LeavesPackedWeightsAloneAndHoldsNoMetadata) {
  constexpr std::uint32_t bits = 0x7fc1'2345;
  Job job({.dir = dir, .every_steps = 1});
  auto& packed = job.model.add("packed", {2}, Role::frozen_parameter);
  packed[0] = std::bit_cast<float>(bits);
  job.checkpoints.set_metadata({{"key", "SECRET"}});
  job.run_to(2);
  json_of({"average", "run", "--last=2", "--dtype=bf16", "--to=mean"});
  EXPECT_THAT(read_file(root / "mean/manifest.json"), Not(HasSubstr("SECRET")));
  packed[0] = 0;
  job.checkpoints.load_weights(root / "mean", {.convert = true});
  EXPECT_EQ(std::bit_cast<std::uint32_t>(packed[0]), bits);
  EXPECT_EQ(job.weight(), 1.5);
}

TEST_F(Average, RefusesWhatWouldGiveAWrongMean) {
  train();
  Job larger({.dir = root / "larger"});
  larger.model.add("extra", {1});
  larger.run_to(1);
  const auto average = [&](const std::string& other) {
    return stepkeep({"average", "run", "40", other, "--to", "mean"});
  };
  EXPECT_TRUE(refused(average("latest"), 2, {"named twice"}));
  EXPECT_TRUE(refused(average("larger"), 1, {"model.extra", "absent"}));
  flip_a_bit(folder(30) / "model.safetensors");
  EXPECT_TRUE(refused(average("30"), 1, {"model.safetensors"}));
  EXPECT_FALSE(fs::exists(root / "mean"));
}

TEST_F(Average, TakesTheLastHealthyStepsEachOnce) {
  {
    Job job({.dir = dir, .every_steps = 10, .on_nan = OnNan::flag});
    job.begin();
    job.train_to(40).checkpoints.save(40, {.tag = "again"});
    job.weight() = NAN;
    job.train_to(50).checkpoints.wait();
  }
  EXPECT_EQ(dump_json(json_of({"average", "run", "--last", "3", "--to", "mean"}).at("steps")),
            "[20,30,40]");
  Job job({.dir = root / "other"});
  job.checkpoints.load_weights(root / "mean");
  EXPECT_EQ(job.weight(), 30);
  EXPECT_TRUE(refused(stepkeep({"average", "run", "--last=5", "--to=x"}), 2, {"only 4 healthy"}));
  EXPECT_TRUE(refused(stepkeep({"average", "run", "--last=0", "--to=x"}), 2, {"--last"}));
  EXPECT_TRUE(refused(stepkeep({"average", "run", "10", "--last=2", "--to=x"}), 2, {"--last"}));
  EXPECT_TRUE(refused(stepkeep({"average", "run", "--to=x"}), 2, {"--last"}));
}

}  // namespace
}  // namespace stepkeep::test
