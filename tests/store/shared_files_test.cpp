// What training leaves alone is stored twice in all, and not once in each checkpoint.

#include "support/core_test.hpp"
#include "support/memory_bucket.hpp"

namespace stepkeep::test {
namespace {

constexpr auto backbone_file = "model-00001-of-00002.safetensors";

struct Backbones : WithRanks {
  /// It takes more than one block to compare, and is large enough for a bucket to copy.
  static constexpr std::int64_t elements = 1'400'000;

  struct FineTuning : Job {
    template <class... Outside>
    explicit FineTuning(Settings settings, Role role = Role::frozen_parameter,
                        const Outside&... outside)
        : Job(std::move(settings), outside...) {
      auto& values = model.add("backbone", {elements}, role);
      std::iota(values.begin(), values.end(), 0.0F);
    }
  };

  [[nodiscard]] fs::path backbone_of(Step step) const { return folder_of(step) / backbone_file; }
  [[nodiscard]] bool share(Step one, Step other) const {
    return fs::equivalent(backbone_of(one), backbone_of(other));
  }
  void expect_intact() const {
    const Checkpointer checkpoints({.dir = dir});
    for (const auto& info : checkpoints.list()) checkpoints.verify(info.path);
  }
};

TEST_F(Backbones, TwoCopiesTakeTurnsWhateverTheRoleTheModeOrTheJob) {
  for (const auto role : {Role::frozen_parameter, Role::other}) {
    for (const auto mode : {Mode::async, Mode::sync, Mode::overlap}) {
      fs::remove_all(dir);
      FineTuning({.dir = dir, .every_steps = 1, .mode = mode}, role).run_to(3);
      FineTuning({.dir = dir, .every_steps = 1, .mode = mode}, role).run_to(4);
      EXPECT_TRUE(share(1, 3) && share(2, 4));
      EXPECT_FALSE(share(3, 4));
      expect_intact();
    }
  }
}

TEST_F(Backbones, WhatTrainsStaysInOneFileThoughItHasNotChanged) {
  FineTuning({.dir = dir, .every_steps = 1}, Role::parameter).run_to(3);
  EXPECT_EQ(fs::hard_link_count(dir / "step-00000003/model.safetensors"), 1);
}

TEST_F(Backbones, OneThatChangesLeavesTheFileToTheOthers) {
  FineTuning job({.dir = dir, .every_steps = 1});
  auto& average = job.model.add("average", {elements}, Role::frozen_parameter);
  for (job.begin(); job.step < 3; job.update()) std::ranges::fill(average, job.step + 1);
  job.checkpoints.wait();
  EXPECT_TRUE(share(1, 3));
}

TEST_F(Backbones, AChangeOfOneValueAnywhereIsSaved) {
  for (const auto place : {std::int64_t{0}, elements - 1}) {
    fs::remove_all(dir);
    FineTuning job({.dir = dir, .every_steps = 1});
    job.begin();
    job.train_to(2).model["backbone"][place] = -1;
    job.train_to(3).checkpoints.on_train_end();
    EXPECT_THAT(job.steps_of(Kind::warning), IsEmpty());
    EXPECT_FALSE(share(1, 3));
    expect_intact();
    FineTuning resumed({.dir = dir});
    resumed.begin();
    EXPECT_EQ(resumed.model["backbone"], job.model["backbone"]);
  }
}

TEST_F(Backbones, AnArrayThatChangesBesideItsSamplesIsSoonWrittenAsAnyOther) {
  FineTuning job({.dir = dir, .every_steps = 1}, Role::other);
  for (job.begin(); job.step < 4; job.update()) job.model["backbone"][job.step] = -1;
  job.checkpoints.wait();
  EXPECT_TRUE(fs::exists(folder_of(4) / "model.safetensors"));
}

TEST_F(Backbones, ADamagedFileIsReportedAndNeverShared) {
  FineTuning({.dir = dir, .every_steps = 1}).run_to(2);
  flip_a_bit(backbone_of(1));
  FineTuning job({.dir = dir, .every_steps = 1});
  job.run_to(5);
  EXPECT_THAT(job.steps_of(Kind::warning), ElementsAre(1));
  EXPECT_TRUE(share(3, 5) && !share(1, 3));
  job.checkpoints.verify(3);
}

TEST_F(Backbones, DamageToTheNewestFallsBackToTheOneBefore) {
  FineTuning({.dir = dir, .every_steps = 1}).run_to(5);
  flip_a_bit(backbone_of(5));
  EXPECT_EQ(FineTuning({.dir = dir}).begin(), 4);
}

TEST_F(Backbones, MilestonesShareAndNothingIsCopiedForIt) {
  WatchedFiles files;
  int created = 0;
  files.before = [&](auto call, const Path& path) {
    if (path.filename() == backbone_file && call == "create") ++created;
  };
  FineTuning job({.dir = dir, .every_steps = 1, .keep_last = 1, .keep_every_steps = 2},
                 Role::frozen_parameter, files.environment());
  EXPECT_THAT(job.run_to(8).kept(), ElementsAre(2, 4, 6, 8));
  EXPECT_EQ(created, 2);
  EXPECT_FALSE(share(6, 8));
}

TEST_F(Backbones, TheTwoNewestPartWhenTheOneBetweenGoes) {
  const Settings settings{.dir = dir, .every_steps = 1, .keep_last = 2, .keep_every_steps = 2};
  FineTuning(settings).run_to(8);
  ASSERT_TRUE(share(2, 4));
  FineTuning(settings).checkpoints.rollback(4);
  EXPECT_FALSE(share(2, 4));
  expect_intact();
}

TEST_F(Backbones, WithoutLinksEachCheckpointHasItsOwn) {
  WatchedFiles files;
  int reads = 0;
  files.before = [&](auto call, const Path& path) {
    if (call == "link") throw_errno(EPERM);
    if (path.filename() == backbone_file && call == "read") ++reads;
  };
  FineTuning({.dir = dir, .every_steps = 1}, Role::frozen_parameter, files.environment()).run_to(3);
  EXPECT_EQ(fs::hard_link_count(backbone_of(3)), 1);
  EXPECT_EQ(reads, 0);
  expect_intact();
}

TEST_F(Backbones, RanksShareWhatTheyWriteTogetherAndTheirSlices) {
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .every_steps = 1});
    job.model.add("backbone", {elements}, Role::frozen_parameter);
    Toy teacher;
    teacher.add("weight", {elements}, Role::frozen_parameter, static_cast<float>(rank.world.rank));
    teacher.parts[0].slice = {{2 * elements}, {rank.world.rank * elements}};
    job.checkpoints.track("teacher", teacher);
    EXPECT_THAT(job.run_to(4).committed(), ElementsAre(1, 2, 3, 4));
  });
  EXPECT_TRUE(share(1, 3) && share(2, 4));
  EXPECT_EQ(fs::hard_link_count(folder_of(4) / "teacher.part-00001.safetensors"), 2);
  expect_intact();
}

TEST_F(Backbones, ABucketGetsThemOnceAsHomeOrAsMirror) {
  const std::string address = "s3://bucket/run";
  for (const auto& settings : {Settings{.dir = address, .every_steps = 1},
                               Settings{.dir = dir, .every_steps = 1, .mirror = address}}) {
    Cloud cloud;
    FineTuning(settings, Role::frozen_parameter, cloud.environment()).run_to(2);
    EXPECT_EQ(cloud.committed().size(), 2);
    EXPECT_LT(cloud.bytes_sent, 5 * elements);
    EXPECT_LT(cloud.bytes_read, elements);
    FineTuning resumed({.dir = address}, Role::frozen_parameter, cloud.environment());
    EXPECT_EQ(resumed.begin(), 2);
  }
}

TEST_F(Backbones, ADownloadSharesWithAllButTheOtherOfTheTwoNewest) {
  Cloud cloud;
  const Settings settings{.dir = dir, .every_steps = 1, .mirror = "s3://bucket/run"};
  FineTuning(settings, Role::frozen_parameter, cloud.environment()).run_to(3);
  fs::remove_all(folder_of(3));
  EXPECT_EQ(FineTuning(settings, Role::frozen_parameter, cloud.environment()).begin(), 3);
  EXPECT_TRUE(share(1, 3) && !share(2, 3));
  expect_intact();
}

TEST_F(Backbones, AnExportSharesNothing) {
  FineTuning job({.dir = dir, .every_steps = 1, .export_every_steps = 1});
  job.run_to(3);
  for (const auto& file : fs::directory_iterator(dir / "exports/step-00000003"))
    EXPECT_EQ(file.hard_link_count(), 1);
  EXPECT_TRUE(fs::exists(dir / "exports/step-00000003/model.safetensors"));
}

}  // namespace
}  // namespace stepkeep::test
