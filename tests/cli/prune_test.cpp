#include "cli/command.hpp"

namespace stepkeep::test {
namespace {

using Prune = Command;

TEST_F(Prune, KeepsTheUnionOfItsRules) {
  train();
  const auto result = json_of({"prune", "run", "--keep-best", "1", "--keep-every-steps", "3e1"});
  EXPECT_THAT(steps_of(result.at("pruned")), ElementsAre(10));
  EXPECT_THAT(live(), ElementsAre(20, 30, 40));
}

TEST_F(Prune, FlagsOverrideTheRecordedRulesOneByOne) {
  train({.keep_last = 4, .keep_best = 1});
  EXPECT_THAT(steps_of(json_of({"prune", "run"}).at("pruned")), IsEmpty());
  json_of({"prune", "run", "--keep-last", "1"});
  EXPECT_THAT(live(), ElementsAre(20, 40));
  json_of({"prune", "run", "--keep-last", "1", "--keep-best", "none"});
  EXPECT_THAT(live(), ElementsAre(40));
}

TEST_F(Prune, ADryRunNamesWhatARealOneDeletes) {
  train();
  const auto planned = json_of({"prune", "run", "--keep-best=1", "--best-mode=MAX", "--dry-run"});
  EXPECT_THAT(steps_of(planned.at("pruned")), ElementsAre(20, 30));
  EXPECT_EQ(json_of({"prune", "run", "--keep-best=1", "--best-mode=MAX"}).at("pruned"),
            planned.at("pruned"));
}

TEST_F(Prune, ShedsAllButTheNewestAndTheOtherCommandsKnowOfIt) {
  train();
  const auto before = fingerprint();
  EXPECT_THAT(steps_of(json_of({"prune", "run", "--keep-full-last=2", "--dry-run"}).at("shed")),
              ElementsAre(10, 20));
  EXPECT_EQ(fingerprint(), before);
  EXPECT_THAT(stepkeep({"prune", "run", "--keep-full-last=2"}).out,
              HasSubstr("shed the training state of 2"));
  EXPECT_THAT(live(), ElementsAre(10, 20, 30, 40));
  EXPECT_THAT(stepkeep({"ls", "run"}).out, HasSubstr("shed"));
  EXPECT_THAT(stepkeep({"show", "run", "10"}).out, ::testing::ContainsRegex("shed +optimizer"));
  json_of({"verify", "run"});
  json_of({"export", "run", "10"});
  json_of({"average", "run", "10", "20", "--to", "mean"});
  EXPECT_TRUE(refused(stepkeep({"rollback", "run", "--to", "10"}), 1, {"has shed"}));
}

TEST_F(Prune, NoRuleOrABadOneIsWrongUse) {
  train();
  const auto before = fingerprint();
  EXPECT_TRUE(refused(stepkeep({"prune", "run"}), 2, {"--keep-last"}));
  EXPECT_TRUE(refused(stepkeep({"prune", "run", "--keep-last=0"}), 2, {"more than 0"}));
  EXPECT_TRUE(refused(stepkeep({"prune", "run", "--keep-last=few"}), 2, {"few"}));
  EXPECT_TRUE(
      refused(stepkeep({"prune", "run", "--keep-best=1", "--best-metric=los"}), 2, {"los"}));
  EXPECT_TRUE(refused(stepkeep({"prune", folder(10), "--keep-last=1"}), 2, {"run folder"}));
  EXPECT_EQ(fingerprint(), before);
}

TEST_F(Prune, DeletesNothingWhileTheCheckpointToResumeFromIsDamaged) {
  train();
  {
    Job job({.dir = dir});
    job.checkpoints.save(50, {.skip = Words{"optimizer"}});
  }
  for (const auto* file : {"optimizer.safetensors", "manifest.json"}) {
    flip_a_bit(folder(40) / file);
    EXPECT_TRUE(refused(stepkeep({"prune", "run", "--keep-last=1"}), 1, {file, "rollback"}));
    EXPECT_EQ(live().size(), 5);
  }
}

TEST_F(Prune, ShedsNothingWhileTheFallbackIsDamaged) {
  train();
  flip_a_bit(folder(30) / "optimizer.safetensors");
  EXPECT_TRUE(refused(stepkeep({"prune", "run", "--keep-full-last=2"}), 1,
                      {"optimizer.safetensors", "Delete", "step-00000030"}));
  EXPECT_TRUE(fs::exists(folder(10) / "optimizer.safetensors"));
  fs::remove_all(folder(30));
  EXPECT_THAT(steps_of(json_of({"prune", "run", "--keep-full-last=2"}).at("shed")),
              ElementsAre(10));
}

TEST_F(Prune, SetAsideAloneClearsOnlyThose) {
  Job job({.dir = dir, .every_steps = 10, .keep_last = 1});
  job.run_to(10);
  fs::copy(folder(10), root / "away");
  job.run_to(20);
  fs::rename(root / "away", folder(10));  // The recorded rule would delete this one.
  fs::create_directory(dir / "set-aside");
  fs::copy(folder(20), dir / "set-aside/step-00000020");
  write_file(dir / "set-aside/notes.txt", "mine");
  EXPECT_THAT(steps_of(json_of({"prune", "run", "--set-aside"}).at("pruned")), ElementsAre(20));
  EXPECT_THAT(live(), ElementsAre(10, 20));
  EXPECT_THAT(names_in(dir / "set-aside"), ElementsAre("notes.txt"));
}

TEST_F(Prune, ClearsLiveAndSetAsideCheckpointsTogether) {
  train();
  json_of({"rollback", "run", "--to", "30"});
  json_of({"prune", "run", "--set-aside", "--keep-last=1"});
  EXPECT_THAT(steps_of(json_of({"ls", "run"})), ElementsAre(30));
}

TEST_F(Prune, LetsARunWhoseCheckpointsAreAllSetAsideStartAfresh) {
  Job({.dir = dir}).run_to(10);
  fs::create_directory(dir / "set-aside");
  fs::rename(folder(10), dir / "set-aside/step-00000010");
  EXPECT_ERROR(Job({.dir = dir}).begin(), none_usable, "stepkeep prune --set-aside");
  json_of({"prune", "run", "--set-aside"});
  EXPECT_EQ(Job({.dir = dir}).begin(), 0);
}

}  // namespace
}  // namespace stepkeep::test
