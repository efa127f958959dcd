#include "format/checksums.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

class Resuming : public InScratchFolder {
 protected:
  Settings settings{.dir = dir, .every_steps = 100};

  void SetUp() override {
    Job job({.dir = dir, .at_steps = {500, 600}, .best_metric = "loss"});
    job.begin();
    job.train_to(500).checkpoints.on_evaluation(500, {{"loss", 0.1}});
    job.train_to(700).checkpoints.on_train_end();
  }

  Step start_with(const std::string& resume) {
    return Job({.dir = dir, .best_metric = "loss", .resume = resume}).begin();
  }
  void damage(const std::string& step, const std::string& file = "optimizer.safetensors") {
    flip_a_bit(dir / ("step-00000" + step) / file);
  }
};

TEST_F(Resuming, EveryWayToNameTheNewest) {
  write_file(root / "latest.txt", " " + (dir / "step-00000700").string() + " \r\n");
  for (const fs::path& which :
       {fs::path("auto"), fs::path("LATEST"), fs::path("700"), fs::path("step-00000700"), dir,
        dir / "step-00000700/", dir / "current.json", root / "latest.txt"}) {
    EXPECT_EQ(start_with(which), 700) << which;
  }
}

TEST_F(Resuming, WhatIsNotThereIsNamed) {
  EXPECT_ERROR(start_with("650"), not_found, "'650'", "step-00000700");
  EXPECT_ERROR(Job({.dir = root / "new", .resume = "latest"}).begin(), not_found, "new");
  write_file(root / "latest.txt", "nowhere");
  EXPECT_ERROR(start_with(root / "latest.txt"), not_found, "latest.txt", "nowhere");
}

TEST_F(Resuming, DamagedNewestIsSetAsideAndItsStepCanBePassedAgain) {
  damage("700");
  Job job(settings);
  EXPECT_EQ(job.begin(), 600);
  EXPECT_EQ(job.weight(), 600);
  EXPECT_THAT(job.steps_of(Kind::fell_back), ElementsAre(700));
  EXPECT_THAT(job.log(), HasSubstr("optimizer.safetensors"));
  EXPECT_THAT(read_file(dir / "current.json"), HasSubstr("step-00000600"));
  EXPECT_THAT(job.train_to(700).kept(), ElementsAre(500, 600, 700));
  EXPECT_THAT(job.set_aside(), ElementsAre(700));
  EXPECT_EQ(job.checkpoints.list()[2].generation, 0);  // Only a rollback outranks later steps.
}

TEST_F(Resuming, DamagedManifestFallsBackToo) {
  damage("700", "manifest.json");
  damage("600", "XXH128SUMS");
  EXPECT_EQ(start_with("latest"), 500);
  EXPECT_THAT(names_in(dir / "set-aside"), ElementsAre("step-00000600", "step-00000700"));
}

TEST_F(Resuming, NothingIsRenamedUntilTheTargetHasPassed) {
  damage("700");
  Job job(settings);
  job.model.add("extra", {1});
  EXPECT_ERROR(job.begin(), state_mismatch, "extra");
  EXPECT_THAT(job.kept(), ElementsAre(500, 600, 700));
}

TEST_F(Resuming, EveryCheckpointDamagedIsAnErrorAtEveryStart) {
  for (const auto* step : {"500", "600", "700"}) damage(step);
  EXPECT_ERROR(start_with("auto"), none_usable, "step-00000500", "step-00000700");
  EXPECT_ERROR(start_with("auto"), none_usable, "step-00000500", "step-00000700");
}

TEST_F(Resuming, OnlySetAsideCheckpointsIsNoFreshStart) {
  Job(settings).checkpoints.rollback(500);
  fs::remove_all(dir / "step-00000500");
  EXPECT_ERROR(start_with("auto"), none_usable, "set aside");
  EXPECT_EQ(start_with(dir / "set-aside/step-00000700"), 700);
}

TEST_F(Resuming, NamedCheckpointNeverFallsBack) {
  damage("700");
  EXPECT_ERROR(start_with("700"), checksum_mismatch, "optimizer.safetensors");
}

TEST_F(Resuming, ErrorThatMayPassIsNoReasonToFallBack) {
  WatchedFiles files;
  files.before = [&](auto call, const Path& path) {
    if (call == "read" && path == dir / "step-00000700/model.safetensors") throw_errno(EIO);
  };
  EXPECT_ERROR(Job(settings, files.environment()).begin(), io, "model.safetensors", "Input/output");
  EXPECT_EQ(start_with("auto"), 700);
}

TEST_F(Resuming, GoingBehindGoodCheckpointsIsRefusedAndNamesRollback) {
  for (const auto* which : {"600", "best"}) {
    EXPECT_ERROR(start_with(which), behind, "step-00000700", "stepkeep rollback");
  }
  damage("600");
  damage("700");
  EXPECT_EQ(start_with("best"), 500);
}

TEST_F(Resuming, RollbackHoldsAfterACrash) {
  {
    Job job(settings);
    job.begin();
    job.step = job.checkpoints.rollback(500).step;
    EXPECT_EQ(job.weight(), 500);
    job.train_to(550).checkpoints.save(550);
  }
  Job job(settings);
  EXPECT_EQ(job.begin(), 550);
  EXPECT_THAT(job.set_aside(), ElementsAre(600, 700));
}

TEST_F(Resuming, RollbackThatNamesNoRunsHoldsForAll) {
  const std::string content =
      R"({"forks":[{"generation":1,"from_generation":0,"from_step":500}],"late_metrics":{}})";
  write_file(dir / ".stepkeep-journal.json",
             R"({"sha256":")" + sha256(content) + R"(","content":)" + content + "}");
  EXPECT_EQ(start_with("auto"), 500);
}

TEST_F(Resuming, InitFromIsUsedOnlyWhileTheRunIsEmptyAndIsNeverChanged) {
  damage("700");
  const auto before = contents_of(dir);
  const Settings branch{.dir = root / "branch", .keep_last = 1, .init_from = dir};
  Job first(branch);
  EXPECT_THAT(first.run_to(610).committed(), ElementsAre(610));
  EXPECT_EQ(first.weight(), 610);
  EXPECT_EQ(contents_of(dir), before);
  fs::remove_all(dir);
  EXPECT_EQ(Job(branch).begin(), 610);
}

TEST_F(Resuming, NewItemIsNamedAndCanBeLeftOutOnce) {
  Job job(settings);
  double average = 1.5;
  job.checkpoints.track("average", average);
  EXPECT_ERROR(job.begin(), none_usable, "lacks the item 'average'", "skip");
  job.checkpoints.restore("latest", {.skip = {{"average"}}});
  EXPECT_EQ(job.begin(), 700);
  job.train_to(701).checkpoints.on_train_end();
  average = 0;
  job.checkpoints.restore();
  EXPECT_EQ(average, 1.5);
}

TEST_F(Resuming, SavedItemThatIsNotTrackedIsReported) {
  Job job({.dir = dir, .skip = {"optimizer"}});
  job.begin();
  EXPECT_THAT(job.log(), HasSubstr("left out optimizer"));
}

TEST_F(Resuming, ItemThatIsTrackedAfterItsCheckpointWasLoadedIsNotTrainedOnOrSaved) {
  int average = 7;
  const Settings own{.dir = root / "own"};
  Job first(own);
  first.begin();
  first.checkpoints.track("average", average);
  first.train_to(2).checkpoints.on_train_end();

  average = 0;
  Job late(own);
  late.checkpoints.restore();
  late.checkpoints.track("average", average);
  EXPECT_ERROR(late.checkpoints.save(3), invalid_use, "'average'", "before on_train_begin");
  EXPECT_ERROR(late.begin(), invalid_use, "'average'");
  late.checkpoints.restore();
  EXPECT_EQ(average, 7);
  late.run_to(3);

  Job later(own);
  EXPECT_ERROR(later.begin(), state_mismatch, "'average'", "before on_train_begin");
  EXPECT_THAT(later.kept(), ElementsAre(2, 3));
}

TEST_F(Resuming, LoadingTheBestSavesTheFinalStepFirst) {
  Job job({.dir = dir, .keep_last = 1, .best_metric = "loss"});
  job.begin();
  job.train_to(705).checkpoints.restore("best");
  EXPECT_EQ(job.weight(), 500);
  EXPECT_ERROR(job.checkpoints.save(706), behind, "rollback");
  job.checkpoints.on_train_end();
  EXPECT_THAT(job.committed(), ElementsAre(705));
  job.checkpoints.restore(705);
  EXPECT_EQ(job.weight(), 705);
}

TEST_F(Resuming, LoadedWeightsAreNeverSavedUnderTheCurrentStep) {
  Job job({.dir = dir, .save_final = false, .on_existing = OnExisting::replace});
  job.begin();
  job.train_to(705).checkpoints.load_weights("best");
  EXPECT_EQ(job.weight(), 500);
  EXPECT_ERROR(job.checkpoints.save(705), invalid_use, "other weights were loaded");
  job.checkpoints.request_save();
  job.checkpoints.poll();
  EXPECT_THAT(job.committed(), IsEmpty());
}

TEST_F(Resuming, FailedApplyRefusesToSaveUntilARestoreSucceeds) {
  struct Fragile : Toy {
    bool broken = true;
    void apply(const State&) override {
      if (std::exchange(broken, false)) throw std::runtime_error("out of memory");
    }
  } model;
  model.add("weight", {2, 3});
  Checkpointer checkpoints({.dir = dir, .skip = {"optimizer"}, .quiet = true});
  checkpoints.track("model", model);
  EXPECT_ERROR(checkpoints.restore(), callback_failed, "'model'", "out of memory");
  EXPECT_ERROR(checkpoints.save(800), invalid_use, "restore failed half-way");
  checkpoints.restore();
  checkpoints.save(800);
  checkpoints.wait();
  EXPECT_EQ(steps_in(checkpoints).back(), 800);
}

}  // namespace
}  // namespace stepkeep::test
