// With keep_full_last, old checkpoints keep only their weights and config.

#include "mirror/mirroring.hpp"

namespace stepkeep::test {
namespace {

struct KeepFullLast : Mirroring {
  [[nodiscard]] Settings shedding(Settings settings = {}) const {
    if (settings.dir.empty()) settings.dir = dir;
    settings.every_steps = 1;
    settings.keep_full_last = settings.keep_full_last.value_or(2);
    return settings;
  }
  std::vector<Step> shed_in(const Path& place) {
    std::vector<Step> steps;
    const Checkpointer checkpoints({.dir = place}, cloud.environment());
    for (const auto& info : checkpoints.list()) {
      checkpoints.verify(info.step);
      if (info.shed) steps.push_back(info.step);
    }
    return steps;
  }

  const Path address = "s3://bucket/run";
};

TEST_F(KeepFullLast, LeavesWeightsAveragesAndConfigAndTrueChecksums) {
  Toy average;
  Toy critic;
  Toy moments;
  Toy config;
  average.add("shadow.0", {2, 3}, Role::other);
  critic.add("weight", {300'000}, Role::other);
  moments.add("first", {2, 3}, Role::other);
  config.value = {{"layers", 2}};
  write_file(root / "words.txt", "a b c");
  Job job(shedding({.verify = Verify::sha256}));
  job.checkpoints.track("ema", average);
  job.checkpoints.track("optimal_critic", critic);
  job.checkpoints.track("opt_g", moments);
  job.checkpoints.track("config", config);
  job.checkpoints.track_files("words", root / "words.txt");
  EXPECT_THAT(job.run_to(4).steps_of(Kind::shed), ElementsAre(1, 2));
  EXPECT_THAT(shed_in(dir), ElementsAre(1, 2));
  EXPECT_THAT(names_in(folder_of(1)),
              ElementsAre("SHA256SUMS", "XXH128SUMS", "assets", "config.json", "ema.safetensors",
                          "manifest.json", "model.safetensors", "optimal_critic.safetensors",
                          "optimal_critic.safetensors.xxh3"));
  EXPECT_THAT(read_file(folder_of(1) / "SHA256SUMS"), Not(HasSubstr("optimizer")));
}

TEST_F(KeepFullLast, CountsOnlyWholeOnesAndSparesTwoAndTaggedOnes) {
  Job job(shedding({.on_nan = OnNan::flag, .keep_full_last = 1}));
  job.begin();
  job.train_to(1).checkpoints.save(1, {.tag = "first"});
  job.train_to(3).weight() = not_a_number;
  job.train_to(4).checkpoints.save(4, {.tag = "light", .skip = {{"optimizer"}}});
  EXPECT_THAT(job.steps_of(Kind::shed), ElementsAre(1));
  EXPECT_TRUE(fs::exists(dir / "first/optimizer.safetensors"));
}

TEST_F(KeepFullLast, AutomaticSavesCostTheProgramsOwnNothing) {
  Job job({.dir = dir, .at_steps = {1, 2}, .keep_full_last = 2, .export_every_steps = 1});
  job.begin();
  EXPECT_THAT(job.train_to(5).kept(), ElementsAre(1, 2, 4, 5));
  EXPECT_THAT(shed_in(dir), IsEmpty());
}

TEST_F(KeepFullLast, ACheckpointWithoutWeightsStaysWhole) {
  Job(shedding({.skip = {"model"}})).run_to(3);
  EXPECT_THAT(shed_in(dir), IsEmpty());
}

TEST_F(KeepFullLast, AShedOneServesItsWeightsAndKeepsItsRank) {
  Job job(shedding({.keep_last = 2, .keep_best = 1, .best_metric = "loss"}));
  job.begin();
  job.train_to(1).checkpoints.on_evaluation(1, {{"loss", 0.5}});
  EXPECT_THAT(job.train_to(5).kept(), ElementsAre(1, 4, 5));
  EXPECT_THAT(shed_in(dir), ElementsAre(1));
  job.checkpoints.on_train_end();
  job.checkpoints.load_weights("best");
  EXPECT_EQ(job.weight(), 1);
  job.checkpoints.restore();
  EXPECT_EQ(job.checkpoints.restore("best").step, 1);
  EXPECT_EQ(job.weight(), 1);
  EXPECT_THAT(job.log(), HasSubstr("it has shed optimizer"));
  EXPECT_ERROR(job.begin(), state_mismatch, "has shed");
}

TEST_F(KeepFullLast, NoRunGoesOnFromAShedOneAndNothingMoves) {
  Job(shedding()).run_to(3);
  const auto before = contents_of(folder_of(3));
  for (const auto& settings : {Settings{.dir = dir, .resume = "1", .skip = {"optimizer"}},
                               Settings{.dir = root / "new", .init_from = folder_of(1)}})
    EXPECT_ERROR(Job(settings).begin(), state_mismatch, "has shed", "load_weights");
  EXPECT_ERROR(Job({.dir = dir}).checkpoints.rollback(1), state_mismatch, "has shed");
  EXPECT_EQ(contents_of(folder_of(3)), before);

  for (const Step step : {2, 3}) flip_a_bit(folder_of(step) / "model.safetensors");
  EXPECT_ERROR(Job({.dir = dir, .skip = {"optimizer"}}).begin(), none_usable, "has shed");
}

TEST_F(KeepFullLast, AFallbackPassesOverItToATaggedOne) {
  Job job(shedding());
  job.begin();
  job.train_to(1).checkpoints.save(1, {.tag = "first"});
  job.train_to(4).checkpoints.on_train_end();
  for (const Step step : {3, 4}) flip_a_bit(folder_of(step) / "model.safetensors");
  EXPECT_EQ(Job({.dir = dir}).checkpoints.restore().path, dir / "first");
}

TEST_F(KeepFullLast, ABucketShedsInPlace) {
  Job(shedding({.dir = address}), cloud.environment()).run_to(4);
  EXPECT_THAT(shed_in(address), ElementsAre(1, 2));
  EXPECT_FALSE(cloud.objects.contains("step-00000001/optimizer.safetensors"));
  EXPECT_EQ(Job({.dir = address}, cloud.environment()).begin(), 4);
}

TEST_F(KeepFullLast, AFolderWaitsUntilTheMirrorHasASuccessor) {
  run_to(2, shedding());
  const auto job = start(shedding());
  cloud.is_down = true;
  EXPECT_THAT(job->train_to(5).steps_of(Kind::shed), ElementsAre(1));
  cloud.is_down = false;
  job->train_to(6).checkpoints.on_train_end();
  EXPECT_THAT(shed_in(dir), ElementsAre(1, 2, 3, 4));
  run_to(7, shedding());
  EXPECT_THAT(shed_in(address), ElementsAre(1, 2, 3, 4, 5));
}

TEST_F(KeepFullLast, ARollbackGivesTheMirrorBackWhatAnotherHostHasShedThere) {
  run_to(2, shedding());
  Job(shedding({.dir = address}), cloud.environment()).run_to(4);
  ASSERT_THAT(shed_in(address), ElementsAre(1, 2));
  Job(mirrored(shedding()), cloud.environment()).checkpoints.rollback(2);
  run_to(2, shedding());
  lose_the_disk();
  EXPECT_EQ(start(shedding())->step, 2);
}

TEST_F(KeepFullLast, RanksLoseTheirOwnStateToo) {
  launch(2, [&](const Rank& rank) { RankJob(rank, shedding()).run_to(3); });
  EXPECT_THAT(names_in(folder_of(1)),
              ElementsAre("XXH128SUMS", "manifest.json", "model.safetensors"));
}

TEST_F(KeepFullLast, OneInFormat1StaysInThatFormat) {
  fs::copy(fs::path(STEPKEEP_TESTS_DIR) / "format/version-1", dir, fs::copy_options::recursive);
  const auto old = Checkpointer({.dir = dir}).list().back().path;
  Job job(shedding());
  for (const Step step : {4, 5}) job.checkpoints.save(step);
  job.checkpoints.wait();
  EXPECT_THAT(shed_in(dir), ::testing::Contains(3));
  EXPECT_THAT(read_file(old / "manifest.json"), HasSubstr("stepkeep/1"));
  EXPECT_FALSE(fs::exists(old / "optimizer.safetensors"));
}

}  // namespace
}  // namespace stepkeep::test
