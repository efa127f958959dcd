// A program that tracks other items than the run's checkpoints hold.

#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

struct JobWithAverage : Job {
  std::int64_t average = 0;

  explicit JobWithAverage(Settings settings) : Job(std::move(settings)) {
    checkpoints.track("ema", average);
  }
};

class ChangedItems : public InScratchFolder {
 protected:
  ChangedItems() { JobWithAverage(settings).run_to(4); }

  [[nodiscard]] Settings skipping() const {
    auto changed = settings;
    changed.skip = {"ema"};
    return changed;
  }

  Settings settings{.dir = dir, .every_steps = 2};
};

TEST_F(ChangedItems, OneThatIsNoLongerTrackedIsRefusedBeforeAnythingChanges) {
  Job job(settings);
  EXPECT_ERROR(job.begin(), state_mismatch, "'ema'", "skip");
  EXPECT_EQ(job.weight(), 0);
}

TEST_F(ChangedItems, SkipGivesItUpForThisStartAndLaterOnes) {
  EXPECT_THAT(Job(skipping()).run_to(6).committed(), ElementsAre(6));
  EXPECT_THAT(Job(skipping()).run_to(8).committed(), ElementsAre(8));
  EXPECT_EQ(Job(settings).begin(), 8);
}

TEST_F(ChangedItems, SoDoesSkippingItInARestoreThatStaysInTheProgram) {
  for (const Step last : {6, 8}) {
    Job job(settings);
    job.checkpoints.restore("latest", {.skip = {{"ema"}}});
    EXPECT_THAT(job.run_to(last).committed(), ElementsAre(last));
  }
}

TEST_F(ChangedItems, AMisspeltSkipIsStillRefused) {
  settings.skip = {"emma"};
  EXPECT_ERROR(JobWithAverage(settings).begin(), invalid_setting, "'emma'");
  settings.dir = root / "fresh";
  EXPECT_ERROR(JobWithAverage(settings).begin(), invalid_setting, "'emma'");
}

TEST_F(ChangedItems, AnEvaluatorMayRestoreAndExportSomeButNotGoOnFromThem) {
  Job job(settings);
  EXPECT_EQ(job.checkpoints.restore().step, 4);
  EXPECT_TRUE(fs::exists(job.checkpoints.export_weights()));
  EXPECT_ERROR(job.checkpoints.save(5), state_mismatch, "'ema'");
  EXPECT_ERROR(job.begin(), state_mismatch, "'ema'");
}

TEST_F(ChangedItems, ABranchMayLeaveItemsOfTheOtherRunBehind) {
  EXPECT_EQ(Job({.dir = root / "branch", .init_from = dir}).run_to(6).weight(), 6);
}

TEST_F(ChangedItems, TrackingItAgainSetsNothingAside) {
  Job(skipping()).run_to(8);
  JobWithAverage job(settings);
  EXPECT_ERROR(job.begin(), none_usable, "step-00000008", "'ema'", "skip");
  settings.resume = "4";
  EXPECT_ERROR(JobWithAverage(settings).begin(), behind, "newer and good");
  job.checkpoints.restore("latest", {.skip = {{"ema"}}});
  EXPECT_EQ(job.begin(), 8);
  EXPECT_THAT(job.set_aside(), IsEmpty());
}

}  // namespace
}  // namespace stepkeep::test
