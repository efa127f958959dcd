// Between folders. tests/s3/test_copying.py has buckets.

#include "cli/command.hpp"

namespace stepkeep::test {
namespace {

class Copy : public Command {
 protected:
  /// The `status` of each checkpoint, newest first.
  Words copy(const Words& more = {}, int status = 0) const {
    Words words{"copy", "run", "copy"};
    words.insert(words.end(), more.begin(), more.end());
    const auto result = json_of(words, status);
    Words statuses;
    for (const auto& each : result.at("checkpoints").as_array())
      statuses.emplace_back(each.at("status").as_string());
    return statuses;
  }
  std::vector<Step> copied() const { return Job({.dir = root / "copy"}).kept(); }
};

TEST_F(Copy, TakesTheRunWithItsLateMetricsAndExportsAndLeavesTheSourceAlone) {
  train();
  json_of({"export", "run"});
  const auto before = fingerprint();
  EXPECT_EQ(copy(), Words(5, "copied"));
  EXPECT_EQ(fingerprint(), before);
  EXPECT_EQ(json_of({"show", "copy", "best"}).at("step"), 20);
  EXPECT_EQ(json_of({"verify", "copy"}).as_array().size(), 5);
  EXPECT_EQ(read_file(root / "copy/current.json"), read_file(dir / "current.json"));
  EXPECT_EQ(copy(), Words(5, "present"));
}

TEST_F(Copy, TakesChosenCheckpointsAndLaterTheRest) {
  train();
  EXPECT_THAT(copy({"best", "latest", "40"}), ElementsAre("copied", "copied"));
  EXPECT_THAT(copied(), ElementsAre(20, 40));
  flip_a_bit(root / "copy/step-00000020/model.safetensors");
  EXPECT_THAT(copy(), ElementsAre("present", "copied", "copied", "copied"));
  json_of({"verify", "copy"});
}

TEST_F(Copy, StoresAFrozenBackboneTwiceAndKeepsTheTwoNewestApart) {
  {
    Job job({.dir = dir, .every_steps = 1});
    job.model.add("backbone", {300'000}, Role::frozen_parameter);
    job.run_to(4);
  }
  const auto backbone = [&](int step) {
    return root / "copy" / folder(step).filename() / "model-00001-of-00002.safetensors";
  };
  copy();
  EXPECT_EQ(fs::hard_link_count(backbone(4)), 1);
  EXPECT_EQ(fs::hard_link_count(backbone(3)), 3);

  flip_a_bit(backbone(4));
  flip_a_bit(backbone(3));
  EXPECT_EQ(copy(), Words(4, "copied"));
  EXPECT_EQ(fs::hard_link_count(backbone(4)), 1);
  EXPECT_EQ(fs::hard_link_count(backbone(3)), 3);

  json_of({"rollback", "run", "--to", "3"});
  copy();
  EXPECT_FALSE(fs::equivalent(backbone(2), backbone(3)));
  json_of({"verify", "copy"});
}

TEST_F(Copy, NamesDamageAndTakesTheOthers) {
  train();
  flip_a_bit(folder(30) / "model.safetensors");
  EXPECT_THAT(copy({}, 1), ElementsAre("copied", "damaged", "copied", "copied"));
  EXPECT_THAT(copied(), ElementsAre(10, 20, 40));
}

TEST_F(Copy, CarriesARollbackAndItsUndo) {
  train();
  copy();
  json_of({"rollback", "run", "--to", "20"});
  copy();
  EXPECT_THAT(copied(), ElementsAre(10, 20));
  json_of({"rollback", "run", "--undo"});
  copy();
  EXPECT_THAT(copied(), ElementsAre(10, 20, 30, 40));
}

TEST_F(Copy, DisplacesNoLongerRunHoweverOftenItsSourceWasRestarted) {
  Job({.dir = dir}).run_to(1);
  copy();
  for (const Step step : {2, 3, 4}) Job({.dir = dir}).run_to(step);
  Job({.dir = root / "copy"}).run_to(100);
  EXPECT_TRUE(refused(stepkeep({"copy", "run", "copy"}), 1, {"step-00000100"}));
  EXPECT_THAT(copied(), ElementsAre(1, 100));
}

TEST_F(Copy, ReadsALiveRunAndDoesNotWriteToOne) {
  Job live({.dir = dir, .every_steps = 1});
  live.begin();
  live.train_to(2).checkpoints.wait();
  copy();
  EXPECT_TRUE(refused(stepkeep({"copy", "copy", "run"}), 1, {"is being written by"}));
  EXPECT_THAT(live.train_to(3).kept(), ElementsAre(1, 2, 3));
}

TEST_F(Copy, RefusesAPlaceWhereTheRunWouldNotBeWhole) {
  train();
  Job({.dir = root / "other"}).run_to(1);
  EXPECT_TRUE(refused(stepkeep({"copy", "run", "other"}), 1, {"another run"}));
  EXPECT_TRUE(refused(stepkeep({"copy", "run", "./run/"}), 2, {"itself"}));
  EXPECT_TRUE(refused(stepkeep({"copy", "none", "copy"}), 2, {"none"}));
  EXPECT_TRUE(refused(stepkeep({"copy", "run", "copy", "99"}), 2, {"99"}));
  EXPECT_TRUE(refused(stepkeep({"copy", "run", "run/exports"}), 2, {"into itself"}));
  EXPECT_TRUE(refused(stepkeep({"copy", "run", "."}), 2, {"holds other folders"}));
  EXPECT_FALSE(fs::exists(root / "copy"));
  copy();
  json_of({"rollback", "copy", "--to", "20"});
  EXPECT_TRUE(refused(stepkeep({"copy", "run", "copy"}), 1, {"has gone on without"}));
}

}  // namespace
}  // namespace stepkeep::test
