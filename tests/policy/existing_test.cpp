#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

class Existing : public InScratchFolder {
 protected:
  void SetUp() override { Job({.dir = dir, .every_steps = 10}).run_to(20); }

  float weight_at(Step step) {
    Job reader({.dir = dir});
    reader.checkpoints.restore(step);
    return reader.weight();
  }
};

TEST_F(Existing, IsRefusedByDefault) {
  Job job({.dir = dir});
  EXPECT_ERROR(job.checkpoints.save(20), already_exists, "step-00000020", "on_existing");
  EXPECT_ERROR(job.checkpoints.save(15), behind, "step-00000020");
  EXPECT_THAT(job.steps_of(Kind::failed), ElementsAre(20, 15));
  EXPECT_EQ(weight_at(20), 20);
}

TEST_F(Existing, SkipReturnsThePathAndPrunesNothing) {
  Job job({.dir = dir, .keep_last = 1, .on_existing = OnExisting::skip});
  EXPECT_EQ(job.checkpoints.save(20), dir / "step-00000020");
  EXPECT_THAT(job.steps_of(Kind::skipped), ElementsAre(20));
  EXPECT_THAT(job.kept(), ElementsAre(10, 20));
  EXPECT_EQ(weight_at(20), 20);
}

TEST_F(Existing, SkipDoesNotTrustADamagedFolder) {
  flip_a_bit(dir / "step-00000020/model.safetensors");
  Job job({.dir = dir, .on_existing = OnExisting::skip});
  EXPECT_ERROR(job.checkpoints.save(20), checksum_mismatch, "model.safetensors");
}

TEST_F(Existing, FreshStartThatReplacesBecomesTheNewestHistory) {
  {
    Job job({.dir = dir, .every_steps = 10, .on_existing = OnExisting::replace, .resume = "never"});
    job.begin();
    job.weight() = 100;
    EXPECT_THAT(job.train_to(10).kept(), ElementsAre(20, 10));
  }
  EXPECT_THAT(names_in(dir), ElementsAre(".stepkeep-journal.json", ".stepkeep-lock", "current.json",
                                         "step-00000010", "step-00000020"));
  Job job({.dir = dir});
  EXPECT_EQ(job.begin(), 10);
  EXPECT_EQ(job.weight(), 110);
}

TEST_F(Existing, FailedReplaceKeepsTheOldCheckpoint) {
  WatchedFiles files;
  files.before = [](auto call, const Path& path) {
    if (call == "create" && path.filename() == "XXH128SUMS") throw_errno(EIO);
  };
  Job job({.dir = dir, .on_existing = OnExisting::replace, .mode = Mode::sync},
          files.environment());
  EXPECT_ERROR(job.checkpoints.save(20), io, "XXH128SUMS");
  EXPECT_TRUE(fs::exists(dir / "step-00000020"));
  EXPECT_EQ(weight_at(20), 20);
}

TEST_F(Existing, GoodCheckpointIsNotReplacedByAWorseOne) {
  Job job({.dir = dir, .on_existing = OnExisting::replace, .mode = Mode::sync});
  EXPECT_ERROR(job.checkpoints.save(20, {.skip = {{"optimizer"}}}), already_exists, "is complete");
  job.weight() = not_a_number;
  EXPECT_ERROR(job.checkpoints.save(20), unhealthy, "was not replaced");
  EXPECT_EQ(weight_at(20), 20);
}

TEST_F(Existing, SkippedFolderOfAnotherStepDoesNotStandInForTheFinalSave) {
  Job job({.dir = dir, .on_existing = OnExisting::skip});
  job.begin();
  job.train_to(25).checkpoints.save(25, {.folder = "step-00000010"});
  job.checkpoints.on_train_end();
  EXPECT_THAT(job.kept(), ElementsAre(10, 20, 25));
}

TEST_F(Existing, NeverIsRefusedAtStartUpWithTheWayOut) {
  EXPECT_ERROR(Job({.dir = dir, .resume = "never"}).begin(), already_exists, "resume=auto",
               "on_existing=replace");
}

TEST_F(Existing, ForeignFolderWithACheckpointsNameIsRefusedAtStartUp) {
  write_file(dir / "step-00000500/model.pt", "someone's weights");
  EXPECT_ERROR(Job({.dir = dir, .on_existing = OnExisting::replace}).begin(), already_exists,
               "step-00000500", "Move it");
}

TEST_F(Existing, ReplaceNeverTakesAForeignFolder) {
  write_file(dir / "logs/train.log", "text");
  Job job({.dir = dir, .on_existing = OnExisting::replace});
  EXPECT_ERROR(job.checkpoints.save(30, {.tag = "logs"}), already_exists, "no stepkeep checkpoint");
  EXPECT_EQ(read_file(dir / "logs/train.log"), "text");
}

}  // namespace
}  // namespace stepkeep::test
