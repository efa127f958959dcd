#include <cmath>
#include <thread>

#include "cli/command.hpp"

namespace stepkeep::test {
namespace {

using Ls = Command;

TEST_F(Ls, ListsStepAgeSizeMetricsAndRankOldestFirst) {
  train();
  const auto listed = json_of({"ls", "run"});
  EXPECT_THAT(steps_of(listed), ElementsAre(10, 20, 30, 40));
  EXPECT_EQ(listed.at(0).at("path"), folder(10).c_str());
  EXPECT_THAT(stepkeep({"ls", "run"}).out,
              AllOf(ContainsRegex("step-00000020 +20 +[0-9]+s +[0-9]+ B +loss=0.25 +best\n"),
                    ContainsRegex("loss=0.75 +latest\n")));
}

TEST_F(Ls, MarksTaggedUnhealthyAndSetAsideCheckpoints) {
  Job job({.dir = dir, .on_nan = OnNan::flag});
  job.checkpoints.save(1, {.tag = "warm"});
  job.checkpoints.save(2);
  job.checkpoints.rollback(1);
  job.weight() = NAN;
  job.checkpoints.save(3);
  job.checkpoints.wait();
  const auto outcome = stepkeep({"ls", "run"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out,
              AllOf(HasSubstr("latest, tag warm\n"), ContainsRegex("unhealthy: NaN.*weight"),
                    ContainsRegex("set-aside/step-00000002 .*set aside\n")));
}

TEST_F(Ls, AnUnreadableManifestIsDamage) {
  train();
  flip_a_bit(folder(30) / "manifest.json");
  const auto listed = json_of({"ls", "run"}, 1);
  EXPECT_EQ(listed.as_array().size(), 4);
  EXPECT_THAT(stepkeep({"ls", "run"}).out, ContainsRegex("step-00000030 +\\? +unreadable"));
}

TEST_F(Ls, AnEmptyFolderIsAnEmptyList) {
  fs::create_directory(dir);
  EXPECT_EQ(json_of({"ls", "run"}), boost::json::array());
}

TEST_F(Ls, TotalsTheCostOfSavesThatWerePrunedRolledBackOrMadeByEarlierJobs) {
  const Settings settings{.dir = dir, .every_steps = 1, .keep_last = 2};
  for (const Step last : {3, 5}) {
    Job job(settings);
    job.checkpoints.track_writer("slow", [](const fs::path&) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    });
    job.run_to(last);
  }
  json_of({"rollback", "run", "--to", "4"});
  Job(settings).run_to(5);

  const auto latest = json_of({"ls", "run"}).at(1);
  const auto& cost = latest.at("cost");
  EXPECT_EQ(cost.at("saves"), 6);
  EXPECT_EQ(cost.at("bytes"), 6 * latest.at("bytes").as_int64());
  EXPECT_GE(cost.at("waited_seconds").as_double(), 0.1);
  EXPECT_GE(cost.at("durable_seconds").as_double(), 0.1);
  EXPECT_THAT(stepkeep({"ls", "run"}).out,
              ContainsRegex("saved so far +6 checkpoints, [0-9.]+ k?B\n"
                            "training waited +[0-9.]+ s \\([0-9.]+ s a save\\)\nuntil durable"));
}

TEST_F(Ls, TrainingBetweenSavesIsNoCost) {
  Job job({.dir = dir, .every_steps = 1});
  job.begin();
  job.train_to(1);
  const auto began = std::chrono::steady_clock::now();
  std::this_thread::sleep_for(std::chrono::seconds(1));
  const std::chrono::duration<double> trained = std::chrono::steady_clock::now() - began;
  job.train_to(2).checkpoints.wait();
  EXPECT_LT(json_of({"ls", "run"}).at_pointer("/1/cost/waited_seconds").as_double(),
            trained.count());
}

TEST_F(Ls, AFolderOfRunsHasALineForEachAndIsNotWritten) {
  dir = root / "runs/done";
  train();
  dir = root / "runs";
  write_file(dir / "logs/train.txt", "no run");
  Job writing({.dir = dir / "live\x1b", .every_steps = 5});
  writing.begin();
  writing.train_to(5).checkpoints.wait();
  Job starting({.dir = dir / "new"});
  starting.begin();

  const auto before = fingerprint();
  EXPECT_THAT(
      stepkeep({"ls", "runs"}).out,
      AllOf(ContainsRegex("done +40 +[0-9]+s +[0-9.]+ k?B +loss=0.25 at 20 +no +finished\n"),
            ContainsRegex("live\\\\x1b +5 .* yes\n"), ContainsRegex("new +yes +no checkpoint"),
            Not(HasSubstr("logs"))));
  const auto runs = json_of({"ls", "runs"});
  EXPECT_EQ(runs.as_array().size(), 3);
  EXPECT_EQ(dump_json(runs.at(0).at("best")), R"({"step":20,"metric":"loss","value":0.25})");
  EXPECT_EQ(runs.at(0).at("writing"), false);
  EXPECT_EQ(runs.at(1).at("writing"), true);
  EXPECT_EQ(fingerprint(), before);
}

TEST_F(Ls, ARunThatHasDivergedIsMarkedAndNotFinished) {
  Job job({.dir = dir, .every_steps = 1, .on_nan = OnNan::flag});
  job.begin();
  job.train_to(1).weight() = std::numeric_limits<float>::quiet_NaN();
  job.train_to(3).checkpoints.on_train_end();
  EXPECT_THAT(stepkeep({"ls", "."}).out, ContainsRegex("run +1 .* unhealthy: NaN .* at step 3\n"));
  EXPECT_EQ(json_of({"ls", "."}).at(0).at("finished"), false);
}

TEST_F(Ls, AWriterThatLeftNoNameIsUnknownAndADamagedRunHidesNoOther) {
  train();
  write_file(dir / ".stepkeep-lock", "");
  Job({.dir = root / "broken"}).run_to(1);
  write_file(root / "broken/.stepkeep-journal.json", "{");
  const auto runs = json_of({"ls", "."}, 1);
  EXPECT_THAT(runs.at(0).at("damage").as_string().c_str(), HasSubstr("journal"));
  EXPECT_EQ(runs.at(1).at("step"), 40);
  EXPECT_EQ(runs.at(1).at("writing"), nullptr);
}

}  // namespace
}  // namespace stepkeep::test
