#include <cmath>

#include "cli/command.hpp"

namespace stepkeep::test {
namespace {

using Rollback = Command;

TEST_F(Rollback, SetsNewerCheckpointsAsideAndTheRunGoesOnFromTheTarget) {
  train({.pointer = "latest.txt"});
  const auto result = json_of({"rollback", "run", "--to", "best"});
  EXPECT_EQ(result.at("step"), 20);
  EXPECT_THAT(steps_of(result.at("set_aside")), ElementsAre(40, 30));
  EXPECT_EQ(read_file(dir / "latest.txt"), "step-00000020\n");
  EXPECT_FALSE(fs::exists(dir / "current.json"));

  Job job({.dir = dir, .every_steps = 10, .accept_changes = {"*"}});
  EXPECT_EQ(job.begin(), 20);
  EXPECT_THAT(job.train_to(30).kept(), ElementsAre(10, 20, 30));
  EXPECT_THAT(job.set_aside(), ElementsAre(30, 40));
}

TEST_F(Rollback, SetsAnUnreadableCheckpointAside) {
  train();
  flip_a_bit(folder(40) / "manifest.json");
  EXPECT_THAT(stepkeep({"rollback", "run", "--to", "30"}).out,
              HasSubstr("set-aside/step-00000040"));
  EXPECT_EQ(stepkeep({"verify", "run"}).status, 0);
}

TEST_F(Rollback, RefusesADamagedAbsentOrForeignTarget) {
  train();
  Job({.dir = root / "other"}).run_to(20);
  flip_a_bit(folder(20) / "model.safetensors");
  EXPECT_TRUE(refused(stepkeep({"rollback", "run", "--to", "20"}), 1, {"model.safetensors"}));
  EXPECT_TRUE(refused(stepkeep({"rollback", "run", "--to", "25"}), 2, {"'25'"}));
  EXPECT_TRUE(refused(stepkeep({"rollback", "run", "--to", "other"}), 2, {"this run's"}));
  EXPECT_THAT(live(), ElementsAre(10, 20, 30, 40));
}

TEST_F(Rollback, RefusesAnUnhealthyTargetAndWarnsOfAPartialOne) {
  {
    Job job({.dir = dir});
    job.checkpoints.save(1, {.skip = Words{"optimizer"}});
    job.weight() = NAN;
    job.checkpoints.save(2);
  }
  EXPECT_TRUE(refused(stepkeep({"rollback", "run", "--to", "2"}), 1, {"NaN"}));
  EXPECT_THAT(stepkeep({"rollback", "run", "--to", "1"}).err, HasSubstr("lacks state"));
}

}  // namespace
}  // namespace stepkeep::test
