#include <unistd.h>

#include <cmath>

#include "cli/command.hpp"

namespace stepkeep::test {
namespace {

using Usage = Command;

/// A well-formed use of each command.
std::vector<Words> every_command(const std::string& path) {
  return {{"ls", path},
          {"show", path},
          {"verify", path},
          {"diff", path, path},
          {"export", path},
          {"prune", path, "--keep-last", "1", "--set-aside"},
          {"rollback", path, "--to", "latest"}};
}

TEST_F(Usage, PrintsItsVersion) {
  const auto outcome = stepkeep({"--version"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.out, "stepkeep " STEPKEEP_VERSION "\n");
}

TEST_F(Usage, EveryCommandHasHelpWithExamples) {
  for (const auto& words : every_command("")) {
    EXPECT_THAT(stepkeep({"--help"}).out, HasSubstr("  " + words[0] + " "));
    const auto outcome = stepkeep({words[0], "--help"});
    EXPECT_EQ(outcome.status, 0);
    EXPECT_THAT(outcome.out, AllOf(HasSubstr("--json"),
                                   HasSubstr("Examples:\n  stepkeep " + words[0] + " runs/")));
  }
}

TEST_F(Usage, AMalformedCommandLineIsWrongUse) {
  EXPECT_TRUE(refused(stepkeep({}), 2, {"Examples"}));
  EXPECT_TRUE(refused(stepkeep({"list"}), 2, {"list", "stepkeep --help"}));
  EXPECT_TRUE(refused(stepkeep({"ls"}), 2, {"DIR", "stepkeep ls --help"}));
  EXPECT_TRUE(refused(stepkeep({"ls", ""}), 2, {"empty"}));
  EXPECT_TRUE(refused(stepkeep({"ls", "run", "--long"}), 2, {"--long"}));
  EXPECT_TRUE(refused(stepkeep({"diff", "run"}), 2, {"RIGHT"}));
  EXPECT_TRUE(refused(stepkeep({"rollback", "run"}), 2, {"--to"}));
  EXPECT_TRUE(refused(stepkeep({"completion", "fish"}), 2, {"fish", "bash"}));
}

TEST_F(Usage, AMistypedPathIsNamedAndNeverCreated) {
  for (const auto& words : every_command("run")) {
    EXPECT_TRUE(refused(stepkeep(words), 2, {dir, "does not exist"})) << words[0];
    EXPECT_EQ(json_of(words, 2).at("error"), "not_found");
    EXPECT_FALSE(fs::exists(dir)) << words[0];
  }
}

TEST_F(Usage, AFolderWithoutCheckpointsIsLeftAsItIs) {
  write_file(dir / "notes.txt", "mine");
  for (const auto& words : every_command("run")) {
    EXPECT_EQ(stepkeep(words).status, words[0] == "ls" ? 0 : 2) << words[0];
  }
  EXPECT_THAT(names_in(dir), ElementsAre("notes.txt"));
}

TEST_F(Usage, ReadersWriteNothing) {
  train();
  fs::remove(dir / ".stepkeep-lock");
  const auto before = fingerprint();
  for (const auto& words : std::vector<Words>{{"ls", "run/"},
                                              {"show", "run"},
                                              {"verify", "run"},
                                              {"diff", "run", "run"},
                                              {"export", "run", "--to", "copy"},
                                              {"prune", "run", "--keep-last=1", "--dry-run"}}) {
    EXPECT_EQ(stepkeep(words).status, 0) << words[0];
    EXPECT_EQ(fingerprint(), before) << words[0];
  }
}

TEST_F(Usage, BesideALiveWriterOnlyPruneAndRollbackAreRefused) {
  Job writer({.dir = dir, .every_steps = 10});
  writer.begin();
  writer.train_to(30).checkpoints.wait();
  for (const auto& words : every_command("run")) {
    const auto outcome = stepkeep(words);
    if (words[0] == "prune" || words[0] == "rollback") {
      EXPECT_TRUE(refused(outcome, 1, {"process " + std::to_string(getpid())}));
    } else {
      EXPECT_EQ(outcome.status, 0) << outcome.err;
    }
  }
  EXPECT_EQ(stepkeep({"prune", "run", "--keep-last=1", "--dry-run"}).status, 0);
  EXPECT_THAT(writer.train_to(40).kept(), ElementsAre(10, 20, 30, 40));
}

TEST_F(Usage, AResultThatCannotBeWrittenIsAFailure) {
  train();
  EXPECT_TRUE(refused(stepkeep({"ls", "run"}, "/dev/full"), 1, {"No space left"}));
}

TEST_F(Usage, NoTextFromACheckpointPutsControlCharactersOnTheTerminal) {
  const std::string nasty = "\x1b[2J\a\r\x7f\xc2\x9b";
  dir = root / ("run" + nasty + "\x9b");
  for (const Step step : {1, 2, 3}) {
    const auto text = nasty + std::to_string(step);
    Job job({.dir = dir});
    job.model.add(nasty, {1}, Role::parameter, step == 3 ? NAN : static_cast<float>(step));
    job.model.value = boost::json::object{{nasty, text}};
    job.checkpoints.pin_contract(job.model.value);
    job.checkpoints.set_metadata(job.model.value);
    job.checkpoints.set_progress(job.model.value);
    job.checkpoints.on_evaluation(step, {{nasty, 1}});
    job.checkpoints.save(step);
  }
  fs::rename(folder(2), dir / nasty);

  auto commands = every_command(dir);
  commands.insert(commands.begin(), {{"diff", "1", "2", "--in", dir},
                                     {"show", dir, "3"},
                                     {"show", dir, "absent"},
                                     {"ls", dir, "--" + nasty}});
  for (auto words : commands) {
    const auto outcome = stepkeep(words);
    // Retention spares a renamed folder, so `prune` has no such text to print.
    if (words[0] != "prune") {
      EXPECT_THAT(outcome.out + outcome.err, HasSubstr("\\x1b[2J")) << words[0];
    }
    words.emplace_back("--json");
    for (const auto& [status, out, err] : {outcome, stepkeep(words)}) {
      EXPECT_EQ((out + err).find_first_of("\x1b\a\r\x7f\x9b"), std::string::npos) << out << err;
    }
  }
}

}  // namespace
}  // namespace stepkeep::test
