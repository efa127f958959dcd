// What stands between a slip in the settings and the loss of the best checkpoint.

#include "stepkeep/early_stopping.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

class Best : public InScratchFolder {
 protected:
  /// Goes on with the run, for a step with each accuracy. Returns the steps that are kept.
  std::vector<Step> train(const std::string& metric, std::optional<BestMode> mode,
                          const std::vector<double>& accuracies) {
    Job job({.dir = dir,
             .every_steps = 1,
             .keep_last = 1,
             .keep_best = 1,
             .best_metric = metric,
             .best_mode = mode});
    job.begin();
    for (const auto accuracy : accuracies) {
      job.update();
      job.checkpoints.on_evaluation(job.step, {{"accuracy", accuracy}, {"ValLoss", 1 - accuracy}});
    }
    return job.kept();
  }
};

TEST_F(Best, OnlyALossRanksWithoutAMode) {
  EXPECT_ERROR(train("accuracy", {}, {}), invalid_setting, "'accuracy' needs best_mode");
  EXPECT_FALSE(fs::exists(dir));
  EXPECT_THAT(train("ValLoss", {}, {0.1, 0.9, 0.5}), ElementsAre(2, 3));
  EXPECT_THAT(train("accuracy", BestMode::max, {0.4}), ElementsAre(2, 4));
  EXPECT_ERROR(EarlyStopping({.metric = "accuracy"}), invalid_use, "needs a mode");
}

TEST_F(Best, AModeDoesNotCarryOverToAMetricFromOutside) {
  const Settings settings{.dir = dir, .best_metric = "loss", .best_mode = BestMode::min};
  setenv("STEPKEEP_SET", "best_metric=accuracy", 1);
  EXPECT_ERROR(effective_settings(settings), invalid_setting, "needs best_mode");
  setenv("STEPKEEP_SET", "best_mode=max;best_metric=accuracy", 1);
  EXPECT_EQ(effective_settings(settings).at("best_mode"), "max");
  unsetenv("STEPKEEP_SET");
}

TEST_F(Best, WhatRankedStaysWhileTheMetricIsMissing) {
  train("accuracy", BestMode::max, {0.1, 0.9, 0.5});
  EXPECT_THAT(train("acuracy", BestMode::max, {0.4, 0.3, 0.2}), ElementsAre(2, 3, 6));
  EXPECT_THAT(train("acurracy", BestMode::max, {0.1}), ::testing::IsSupersetOf({2, 3, 7}));
  EXPECT_THAT(train("accuracy", BestMode::max, {0.1}), ElementsAre(2, 8));
}

TEST_F(Best, ABaselineCompetesWhetherItComesBeforeTheStartOrAfter) {
  for (const bool is_early : {false, true}) {
    const Settings settings{
        .dir = root / (is_early ? "early" : "late"), .keep_best = 1, .best_metric = "loss"};
    {
      Job job(settings);
      if (is_early) job.checkpoints.on_evaluation(0, {{"loss", 1}});
      job.begin();
      if (!is_early) job.checkpoints.on_evaluation(0, {{"loss", 1}});
      EXPECT_THAT(job.kept(), ElementsAre(0));
    }
    Job again(settings);  // After a crash, which repeats the baseline.
    again.begin();
    again.checkpoints.on_evaluation(0, {{"loss", 1}});
    again.train_to(2).checkpoints.on_evaluation(2, {{"loss", 2}});
    again.checkpoints.on_train_end();
    EXPECT_THAT(again.steps_of(Kind::skipped), IsEmpty());
    EXPECT_EQ(again.checkpoints.restore("best").step, 0);
  }
}

TEST_F(Best, SoDoesTheBaselineOfABranch) {
  Job({.dir = root / "base"}).run_to(5);
  Job job({.dir = dir, .keep_best = 1, .best_metric = "loss", .init_from = root / "base"});
  job.checkpoints.on_evaluation(job.begin(), {{"loss", 1}});
  EXPECT_THAT(job.kept(), ElementsAre(5));
}

}  // namespace
}  // namespace stepkeep::test
