#include <latch>

#include "routines/routine.hpp"
#include "support/watched_files.hpp"

namespace stepkeep::test {
namespace {

struct TagsAndOptions : Routine {
  TagsAndOptions() : Routine("tags_and_options.json") {}

  fs::path pointer = dir / "latest_checkpointed_iteration.txt";
};

TEST_F(TagsAndOptions, ATagTakesTheStepsPlaceAndATextFileNamesTheNewest) {
  Job job(settings());
  job.begin();
  job.train_to(500).checkpoints.wait();
  EXPECT_EQ(read_file(pointer), "500\n");
  for (const Step step : {510, 520}) {
    EXPECT_EQ(job.train_to(step).checkpoints.save(step, {.tag = "warm"}), dir / "warm");
  }
  job.checkpoints.wait();
  EXPECT_EQ(read_file(pointer), "warm\n");
  EXPECT_EQ(Job(settings()).checkpoints.restore("warm").step, 520);
}

TEST_F(TagsAndOptions, TheCallerNeedNotWaitAndMayChangeTheStateAtOnce) {
  EXPECT_EQ(settings().mode, Mode::async);
  Job job(settings());
  job.weight() = 1;
  job.checkpoints.save(1);
  job.weight() = 2;
  job.checkpoints.restore(1);
  EXPECT_EQ(job.weight(), 1);
}

TEST_F(TagsAndOptions, SavesOnlyTheParametersThatRequireGradients) {
  Job job(settings({"trainable_only=true"}));
  job.model.add("backbone", {1000}, Role::frozen_parameter, 1);
  job.run_to(500);
  EXPECT_LT(fs::file_size(dir / "500/model.safetensors"), 1000 * sizeof(float));

  Job resumed(settings({"trainable_only=true"}));
  resumed.model.add("backbone", {1000}, Role::frozen_parameter, 1);
  resumed.begin();
  EXPECT_EQ(resumed.weight(), 500);
}

TEST_F(TagsAndOptions, LeavesOutOptimizerSchedulerOrGeneratorsPerRunOrPerSave) {
  double rate = 0.1;
  int seed = 4;
  Job job(settings({"skip=optimizer,scheduler"}));
  job.checkpoints.track("scheduler", rate);
  job.checkpoints.track("rng", seed);
  job.checkpoints.save(1);
  job.checkpoints.save(2, {.skip = std::vector<std::string>{"rng"}});
  job.checkpoints.wait();
  const auto saved = job.checkpoints.list();
  EXPECT_THAT(saved.at(0).items, ElementsAre("model", "rng"));
  EXPECT_THAT(saved.at(1).items, ElementsAre("model", "optimizer", "scheduler"));
}

TEST_F(TagsAndOptions, SavesATrackersNamedGeneratorStates) {
  using States = std::map<std::string, std::vector<std::uint64_t>>;
  const States saved{{"model-parallel-rng", {1, UINT64_MAX}}, {"data-parallel-rng", {3, 4}}};
  States states = saved;
  Job job(settings());
  job.checkpoints.track("rng_tracker", states);
  job.run_to(500);
  states.clear();
  job.checkpoints.restore();
  EXPECT_EQ(states, saved);
}

TEST_F(TagsAndOptions, AnEnginesFilesArePublishedOnlyAfterItReturns) {
  Job job(settings());
  job.checkpoints.track_writer("engine", [&](const fs::path& folder) {
    write_file(folder / "engine/partition_0.bin", "partition");
    EXPECT_THAT(visible(), IsEmpty());
  });
  job.run_to(500);
  EXPECT_EQ(read_file(dir / "500/engine/partition_0.bin"), "partition");
  flip_a_bit(dir / "500/engine/partition_0.bin");
  EXPECT_ERROR(job.checkpoints.verify(), checksum_mismatch, "partition_0.bin");
}

TEST_F(TagsAndOptions, NoRankWaitsForASlowOneButThePointerDoes) {
  std::latch checked(1);
  launch(2, [&](const Rank& rank) {
    WatchedFiles files;
    files.before = [&](auto call, const fs::path&) {
      if (call == "create" && rank.is(1)) checked.wait();
    };
    RankJob job(rank, settings(), files.environment());
    job.checkpoints.save(1, {.tag = "warm"});
    if (rank.is(0)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));  // Time to publish too early.
      EXPECT_THAT(visible(), IsEmpty());
      checked.count_down();
    }
    job.checkpoints.wait();
    EXPECT_EQ(read_file(pointer), "warm\n");
  });
}

TEST_F(TagsAndOptions, InEachPositionTheFirstReplicaWritesAndTheTrackerFollowsItsRank) {
  using States = std::map<std::string, int>;
  const auto program = [&](const Rank& rank) {
    Toy stage;
    auto& weight = stage.add("weight", {1}, Role::parameter, static_cast<float>(rank.world.rank));
    const States saved{{"model-parallel-rng", rank.world.rank}};
    auto states = saved;
    RankJob job(rank, settings());
    job.checkpoints.track("stage", stage, Sharing::per_position);
    job.checkpoints.track("rng_tracker", states, Sharing::per_rank);
    job.run_to(1);
    weight[0] = -1;
    states.clear();
    job.checkpoints.restore();
    EXPECT_EQ(weight[0], rank.world.position);  // Its first replica has that rank.
    EXPECT_EQ(states, saved);
  };
  launch(4, program, 2);
  auto files = names_in(dir / "1");
  std::erase_if(files, [](const std::string& name) { return !name.starts_with("stage"); });
  EXPECT_THAT(files, ElementsAre("stage.part-00000.safetensors", "stage.part-00001.safetensors"));
}

TEST_F(TagsAndOptions, AnEngineWritesOnEveryRankIntoTheOneCheckpoint) {
  launch(3, [&](const Rank& rank) {
    RankJob job(rank, settings());
    const auto engine = [&](const fs::path& folder) {
      write_file(folder / ("partition_" + std::to_string(rank.world.rank)), "partition");
      EXPECT_THAT(visible(), IsEmpty());
    };
    job.checkpoints.track_writer("engine", engine, Sharing::per_rank);
    job.run_to(1);
  });
  EXPECT_THAT(names_in(dir / "1"),
              ::testing::IsSupersetOf({"partition_0", "partition_1", "partition_2"}));
  flip_a_bit(dir / "1/partition_2");
  EXPECT_ERROR(Checkpointer(settings()).verify(), checksum_mismatch, "partition_2");
}

}  // namespace
}  // namespace stepkeep::test
