// Which saved tensor or parameter group goes into which live one.

#include "stepkeep/parameter_groups.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

/// The file has "weight" and "pooler", all 7.
class LoadThatIsNotStrict : public InScratchFolder {
 protected:
  LoadThatIsNotStrict() {
    Job base({.dir = root / "base"});
    base.model.add("pooler", {2}, Role::parameter, 7);
    base.run_to(7);
  }

  fs::path file = root / "base/step-00000007/model.safetensors";
  Job job{{.dir = dir}};
};

TEST_F(LoadThatIsNotStrict, LoadsTheCommonNamesAndReportsTheOthers) {
  job.model.add("head", {2}, Role::parameter, 1);
  job.model.tie("output", "weight");
  EXPECT_ERROR(job.checkpoints.load_weights(file), state_mismatch, "head", "pooler");
  const auto report = job.checkpoints.load_weights(file, {.strict = false});
  EXPECT_THAT(report.missing, ElementsAre("head"));
  EXPECT_THAT(report.unused, ElementsAre("pooler"));
  EXPECT_EQ(job.weight(), 7);
  EXPECT_THAT(job.model["head"], ElementsAre(1, 1));
}

TEST_F(LoadThatIsNotStrict, RefusesAnotherShapeUnlessItIsExcluded) {
  job.model.add("pooler", {3});
  EXPECT_ERROR(job.checkpoints.load_weights(file, {.strict = false}), state_mismatch,
               "pooler was saved as");
  EXPECT_EQ(job.weight(), 0);
  const auto report = job.checkpoints.load_weights(file, {.exclude = {"pooler"}, .strict = false});
  EXPECT_THAT(report.missing, ElementsAre("pooler"));
  EXPECT_EQ(job.weight(), 7);
}

TEST_F(LoadThatIsNotStrict, RefusesToLoadNothing) {
  EXPECT_ERROR(job.checkpoints.load_weights(file, {.rename = {{"", "module."}}, .strict = false}),
               state_mismatch, "live but not saved: weight");
  EXPECT_ERROR(job.checkpoints.load_weights(file, {.exclude = {"weight"}, .strict = false}),
               state_mismatch, "saved but not live: pooler");
}

TEST_F(LoadThatIsNotStrict, MayLoadNothingIntoOneStageOfAPipeline) {
  Toy stage;
  stage.add("head", {2});
  job.checkpoints.track("stage", stage, Sharing::partitioned);
  const auto report = job.checkpoints.load_weights(file, {.item = "stage", .strict = false});
  EXPECT_THAT(report.missing, ElementsAre("head"));
  EXPECT_THAT(report.unused, ::testing::UnorderedElementsAre("weight", "pooler"));
}

TEST_F(LoadThatIsNotStrict, ChecksTheFrozenWeightsThatAnAdapterWasTrainedOn) {
  const auto base = [](Job& adapter) -> auto& {
    return adapter.model.add("base", {2}, Role::frozen_parameter, 3);
  };
  Job trained({.dir = root / "adapter", .trainable_only = true});
  base(trained);
  trained.run_to(2);
  Job other({.dir = root / "other"});
  base(job);
  base(other)[0] = 4;
  EXPECT_THAT(job.checkpoints.load_weights(root / "adapter", {.strict = false}).missing,
              ElementsAre("base"));
  EXPECT_ERROR(other.checkpoints.load_weights(root / "adapter", {.strict = false}),
               contract_mismatch, "frozen_weights");
}

TEST(GroupMatching, GoesByNamesAndPairsEqualGroupsInTheirOrder) {
  EXPECT_THAT(match_groups({{"a", "b"}, {}, {}}, {{}, {"b", "a"}, {}}, GroupRule::same_parameters),
              ElementsAre(1U, 0U, 2U));
}

TEST(GroupMatching, NamesWhatDiffers) {
  const ParameterGroups saved(1, {"a", "b", "c"});
  const auto match = [&](const ParameterGroups& live) {
    return match_groups(saved, live, GroupRule::same_order);
  };
  EXPECT_ERROR(match({}), state_mismatch, "1 in the checkpoint and 0");
  EXPECT_ERROR(match({{"a", "b", "d"}}), state_mismatch, "live group has [d]", "saved one [c]");
  EXPECT_ERROR(match({{"a", "c", "b"}}), state_mismatch, "'c' in the place of 'b'");
  EXPECT_ERROR(match({{"a", "b", "c", "c"}}), state_mismatch, "saved order");
}

TEST(GroupMatching, TakesTheSavedGroupWithMostInCommonAndTheFirstOfATie) {
  const ParameterGroups saved{{"a", "shared"}, {"b", "c", "shared"}, {"d"}};
  const ParameterGroups live{{"a", "b", "c"}, {"d", "a"}, {}, {"shared", "b"}, {"new"}, {}};
  EXPECT_THAT(match_groups(saved, live, GroupRule::most_in_common),
              ElementsAre(1U, 0U, 2U, 1U, std::nullopt, std::nullopt));
}

}  // namespace
}  // namespace stepkeep::test
