#include "routines/routine.hpp"
#include "support/watched_files.hpp"

namespace stepkeep::test {
namespace {

struct IntervalAndFinal : Routine {
  IntervalAndFinal() : Routine("interval_and_final.json") {}
};

TEST_F(IntervalAndFinal, SavesAtPositiveMultiplesAndAtTheLastStepUnderTheBareStep) {
  Job(settings({"total_steps=2500"})).run_to(2500);
  EXPECT_THAT(visible(), ElementsAre("1000", "2000", "2500"));
}

TEST_F(IntervalAndFinal, ALoopThatCountsFromZeroCanKeepItsFolderNames) {
  const Step total = 25;
  Job job(settings({"every_steps=none", "total_steps=none"}));
  for (Step index = job.begin(); index < total; ++index) {
    job.update();
    if ((index > 0 && index % 10 == 0) || index == total - 1) {
      job.checkpoints.save(index + 1, {.folder = std::to_string(index)});
    }
  }
  job.checkpoints.on_train_end();
  EXPECT_THAT(visible(), ElementsAre("10", "20", "24"));

  Job reader(settings());
  EXPECT_EQ(reader.checkpoints.restore(dir / "20").step, 21);
  EXPECT_EQ(reader.weight(), 21);
}

TEST_F(IntervalAndFinal, ReplacesAnExistingFolder) {
  Job(settings()).run_to(1000);
  Job second(settings({"resume=never"}));
  second.weight() = 7;
  second.run_to(1000);

  Job reader(settings());
  reader.checkpoints.restore(1000);
  EXPECT_EQ(reader.weight(), 1007);
  EXPECT_THAT(visible(), ElementsAre("1000"));
}

TEST_F(IntervalAndFinal, ClearsTheStagingFolderOfASaveThatDied) {
  fs::path staged;
  {
    Job job(settings());
    job.checkpoints.track_writer("witness", [&](const fs::path& folder) { staged = folder; });
    job.run_to(1);
  }
  write_file(staged / "model.safetensors", "half");
  Job(settings()).begin();
  EXPECT_FALSE(fs::exists(staged));
}

TEST_F(IntervalAndFinal, SavesTiedWeightsOptimizerConfigTimeAndStatistics) {
  write_file(root / "statistics/norm_stats.json", R"({"mean": 0.5})");
  const Json config = {{"rate", 0.001}, {"name", "arm"}};
  Job job(settings());
  job.model.add("embedding", {1000}, Role::parameter, 3);
  job.model.tie("head", "embedding");
  job.checkpoints.set_metadata(config);
  job.checkpoints.track_files("arm", root / "statistics");
  job.run_to(1000);
  EXPECT_LT(fs::file_size(dir / "1000/model.safetensors"), 2000 * sizeof(float));

  Job resumed(settings());
  resumed.model.add("embedding", {1000});
  resumed.model.add("head", {1000});
  const auto start = resumed.checkpoints.on_train_begin();
  EXPECT_EQ(start.step, 1000);
  EXPECT_EQ(start.metadata, config);
  EXPECT_EQ(resumed.model["head"].back(), 3);
  EXPECT_EQ(resumed.optimizer["weight.moment"].back(), -1000);
  EXPECT_EQ(read_file(start.path / "assets/arm/norm_stats.json"), R"({"mean": 0.5})");
  EXPECT_THAT(resumed.checkpoints.list().at(0).created_at,
              ::testing::MatchesRegex("[0-9-]{10}T[0-9:.]+Z"));
}

TEST_F(IntervalAndFinal, LogsALineAndTellsATracker) {
  Checkpointer checkpoints(settings());
  int counter = 0;
  checkpoints.track("counter", counter);
  std::vector<Step> tracked;
  checkpoints.add_listener([&](const Event& event) {
    if (event.kind == Event::Kind::committed) tracked.push_back(event.step);
  });
  ::testing::internal::CaptureStderr();
  checkpoints.save(1000);
  checkpoints.wait();
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("committed step 1000"));
  EXPECT_THAT(tracked, ElementsAre(1000));
}

TEST_F(IntervalAndFinal, OnlyTheMainRankWritesAndReplaces) {
  write_file(root / "statistics/norm_stats.json", "{}");
  for (const float first_weight : {0.0F, 7.0F}) {
    launch(3, [&](const Rank& rank) {
      std::atomic<int> created = 0;
      WatchedFiles files;
      files.before = [&](auto call, const fs::path&) { created += call == "create" ? 1 : 0; };
      Job job(settings({"resume=never", "spread_writes=false", "total_steps=1500"}),
              files.environment());
      job.checkpoints.join(rank.world);
      job.checkpoints.track_files("arm", root / "statistics");
      job.weight() = first_weight;
      EXPECT_THAT(job.run_to(1500).committed(), ElementsAre(1000, 1500));
      EXPECT_EQ(created > 0, rank.is(0));
    });
  }
  EXPECT_THAT(visible(), ElementsAre("1000", "1500"));
  Job reader(settings());
  reader.checkpoints.load_weights(1500);
  EXPECT_EQ(reader.weight(), 1507);
}

}  // namespace
}  // namespace stepkeep::test
