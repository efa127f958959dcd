#include <cmath>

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
  Job job({.dir = dir});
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

}  // namespace
}  // namespace stepkeep::test
