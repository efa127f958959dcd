// One resume, also with another count of ranks.

#include "support/core_test.hpp"
#include "support/memory_bucket.hpp"

namespace stepkeep::test {
namespace {

using RanksResume = WithRanks;

TEST_F(RanksResume, EachRankGetsItsOwnItemsBack) {
  launch(3, [&](const Rank& rank) { RankJob(rank, {.dir = dir}).run_to(4); });
  launch(3, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir});
    const auto start = job.checkpoints.on_train_begin();
    EXPECT_EQ(start.path, folder_of(4));
    EXPECT_THAT(start.left_behind, IsEmpty());
    EXPECT_EQ(job.weight(), 4);
    EXPECT_EQ(job.draws, 4 * (rank.world.rank + 1));
  });
}

TEST_F(RanksResume, DamageThatOnlyOneRankSeesMakesAllFallBack) {
  for (const auto* file : {"rng.rank-00000.json", "rng.rank-00002.json", "model.safetensors"}) {
    launch(3, [&](const Rank& rank) { RankJob(rank, {.dir = dir, .every_steps = 2}).run_to(4); });
    flip_a_bit(folder_of(4) / file);
    launch(3, [&](const Rank& rank) {
      RankJob job(rank, {.dir = dir});
      EXPECT_EQ(job.begin(), 2) << file;
      EXPECT_EQ(job.draws, 2 * (rank.world.rank + 1));
      EXPECT_EQ(job.steps_of(Kind::fell_back).size(), rank.is(0) ? 1 : 0);
    });
  }
}

TEST_F(RanksResume, ARankThatSeesAnotherCheckpointIsRefused) {
  for (const auto* run : {"a", "b"})
    launch(2, [&](const Rank& rank) { RankJob(rank, {.dir = dir / run}).run_to(1); });
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir / (rank.is(0) ? "a" : "b")});
    EXPECT_ERROR(job.checkpoints.restore(), ranks_disagree, "not the checkpoint that rank 0 sees");
    EXPECT_EQ(job.weight(), 0);
  });
}

TEST_F(RanksResume, EachFileIsVerifiedByOneRank) {
  launch(3, [&](const Rank& rank) { RankJob(rank, {.dir = dir}).run_to(1); });
  std::vector<std::atomic<int>> opened(3);
  launch(3, [&](const Rank& rank) {
    WatchedFiles files;
    files.before = [&](auto call, const Path& path) {
      if (call == "open" && path.extension() == ".safetensors") ++opened[rank.world.rank];
    };
    std::int64_t draws = 0;
    Checkpointer checkpoints({.dir = dir, .quiet = true}, files.environment());
    checkpoints.join(rank.world);
    checkpoints.track("rng", draws, Sharing::per_rank);
    checkpoints.restore();
  });
  EXPECT_THAT(std::vector<int>(opened.begin(), opened.end()), ElementsAre(1, 1, 0));
}

TEST_F(RanksResume, AMismatchOnOneRankChangesNothingOnAny) {
  launch(2, [&](const Rank& rank) { RankJob(rank, {.dir = dir, .every_steps = 2}).run_to(4); });
  flip_a_bit(folder_of(4) / "model.safetensors");
  const auto before = names_in(dir);
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir});
    if (rank.is(1)) job.optimizer.add("extra", {1});
    EXPECT_ERROR(job.begin(), state_mismatch, "extra");
    EXPECT_EQ(job.weight(), 0);
  });
  EXPECT_EQ(names_in(dir), before);
}

struct Reseeded final : Stateful {
  std::uint64_t seed = 0;

  State capture() override { return {.value = seed}; }
  Sharing sharing() override { return Sharing::per_rank; }
  bool reshard(const State& /*first*/, const Resharding& resharding) override {
    seed = resharding.seed;
    return false;
  }
};

TEST_F(RanksResume, AnotherCountGetsSeedsThatDifferByRankAndSavedStateAndRepeat) {
  const auto seeds_after = [&](const char* name, std::uint64_t first_seed) {
    std::vector<std::uint64_t> seeds(3);
    for (const int ranks : {2, 3}) {
      launch(ranks, [&](const Rank& rank) {
        Reseeded noise;
        noise.seed = first_seed;
        RankJob job(rank, {.dir = dir / name, .on_world_change = OnWorldChange::reshard});
        job.checkpoints.track("noise", noise);
        job.run_to(2);
        seeds.at(rank.world.rank) = noise.seed;
      });
    }
    return seeds;
  };
  auto seeds = seeds_after("a", 1);
  EXPECT_EQ(seeds, seeds_after("b", 1));
  std::ranges::copy(seeds_after("c", 2), std::back_inserter(seeds));
  EXPECT_EQ(std::set(seeds.begin(), seeds.end()).size(), 6);
}

TEST_F(RanksResume, AnotherCountIsRefusedWithBothCountsUnlessReshardingIsAskedFor) {
  launch(4, [&](const Rank& rank) { RankJob(rank, {.dir = dir}).run_to(2); });
  launch(6, [&](const Rank& rank) {
    EXPECT_ERROR(RankJob(rank, {.dir = dir}).begin(), world_mismatch, "4 ranks", "has 6",
                 "reshard");
    RankJob job(rank, {.dir = dir, .on_world_change = OnWorldChange::reshard});
    EXPECT_THAT(job.checkpoints.on_train_begin().left_behind, ElementsAre("rng"));
    EXPECT_THAT(job.log(), HasSubstr("start afresh: rng"));
    EXPECT_EQ(job.weight(), 2);
    EXPECT_EQ(job.draws, 0);
  });
  Job alone({.dir = dir});
  EXPECT_ERROR(alone.begin(), world_mismatch, "4 ranks", "has 1");
  alone.checkpoints.load_weights("latest");
  EXPECT_EQ(alone.weight(), 2);
}

TEST_F(RanksResume, RollbackRestoreAndExportAreCallsOfAllRanks) {
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .every_steps = 2, .export_as = ExportType::bf16});
    job.begin();
    job.step = job.train_to(6).checkpoints.rollback(2).step;
    EXPECT_EQ(job.draws, 2 * (rank.world.rank + 1));
    job.train_to(3).checkpoints.on_train_end();
    job.checkpoints.restore(2);
    EXPECT_ERROR(job.checkpoints.save(7), behind, "rollback");
  });
  EXPECT_THAT(saved_steps(), ElementsAre(2, 3));
  EXPECT_THAT(names_in(dir / "exports"), ElementsAre("step-00000003-bf16"));
}

TEST_F(RanksResume, ModelParallelStateFollowsItsPosition) {
  const auto program = [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .on_world_change = OnWorldChange::reshard});
    Toy stage;
    auto& weight = stage.add("layer" + std::to_string(rank.world.position), {1});
    job.checkpoints.track("stage", stage, Sharing::per_position);
    if (job.begin() > 0) {
      EXPECT_EQ(weight[0], 10 + rank.world.position);
    }
    weight[0] = static_cast<float>(10 + rank.world.rank);
    job.train_to(job.step + 1).checkpoints.on_train_end();
  };
  launch(4, program, 2);
  launch(6, program, 2);
  launch(1, [&](const Rank& rank) {
    EXPECT_ERROR(program(rank), world_mismatch, "'stage' for 2 model-parallel positions", "has 1");
  });
}

using HasCheckpoints = WithRanks;

TEST_F(HasCheckpoints, SeesTheMirrorFromAnEmptyDiskOnEveryRank) {
  Cloud cloud;
  for (const bool is_new : {true, false}) {
    launch(2, [&](const Rank& rank) {
      Settings settings{.dir = dir};
      settings.mirror = "s3://bucket/run";
      RankJob job(rank, settings, cloud.environment());
      EXPECT_EQ(job.checkpoints.has_checkpoints(), !is_new);
      EXPECT_EQ(job.begin(), is_new ? 0 : 1);
      job.train_to(1).checkpoints.on_train_end();
      EXPECT_TRUE(job.checkpoints.has_checkpoints());
    });
    fs::remove_all(dir);
  }
}

}  // namespace
}  // namespace stepkeep::test
