#include "cli/command.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

namespace stepkeep::test {

::testing::AssertionResult refused(const Outcome& outcome, int status, const Words& words) {
  const auto said = [&](const auto& word) { return outcome.err.find(word) != std::string::npos; };
  return ::testing::AssertionResult(outcome.status == status && std::ranges::all_of(words, said))
         << "status " << outcome.status << ": " << outcome.err;
}

std::vector<Step> steps_of(const Json& array) {
  std::vector<Step> steps;
  for (const auto& element : array.as_array()) steps.push_back(element.at("step").as_int64());
  return steps;
}

std::string drain(int descriptor) {
  std::string text;
  std::array<char, 4096> block{};
  for (ssize_t count = 0; (count = read(descriptor, block.data(), block.size())) > 0;) {
    text.append(block.data(), count);
  }
  close(descriptor);
  return text;
}

Outcome Command::stepkeep(const Words& words, const fs::path& out, const fs::path& err) const {
  const auto out_path = out.empty() ? root / "stdout" : out;
  const auto err_path = err.empty() ? root / "stderr" : err;
  constexpr int flags = O_WRONLY | O_CREAT | O_TRUNC | O_NOCTTY;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out_path.c_str(), flags, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, err_path.c_str(), flags, 0600);

  // `env -C` changes the working folder, which posix_spawn cannot do in older C libraries.
  Words all = launcher;
  all.insert(all.end(), {"env", "-C", root, STEPKEEP_COMMAND});
  all.insert(all.end(), words.begin(), words.end());
  std::vector<char*> argv(all.size() + 1);
  std::ranges::transform(all, argv.begin(), [](std::string& word) { return word.data(); });
  pid_t child = 0;
  const int error = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), STEPKEEP_COMMAND);

  int status = 0;
  waitpid(child, &status, 0);
  return {.status = WIFEXITED(status) ? WEXITSTATUS(status) : -1,
          .out = out.empty() ? read_file(out_path) : "",
          .err = err.empty() ? read_file(err_path) : ""};
}

Json Command::json_of(Words words, int status) const {
  words.emplace_back("--json");
  const auto outcome = stepkeep(words);
  EXPECT_EQ(outcome.status, status) << outcome.out << outcome.err;
  return outcome.json();
}

void Command::train(Settings settings) const {
  settings.dir = dir;
  settings.every_steps = 10;
  settings.best_metric = "loss";
  Job job(settings);
  job.checkpoints.pin_contract({{"dataset", "corpus-v1"}, {"batch", 32}});
  job.begin();
  for (const double loss : {0.9, 0.25, 0.5, 0.75}) {
    job.train_to(job.step + 10);
    job.checkpoints.on_evaluation(job.step, {{"loss", loss}});
  }
  job.checkpoints.on_train_end();
}

fs::path Command::folder(Step step) const {
  const auto digits = std::to_string(step);
  return dir / ("step-" + std::string(8 - digits.size(), '0') + digits);
}

std::vector<Step> Command::live() const { return steps_in(Checkpointer({.dir = dir})); }

std::map<fs::path, fs::file_time_type> Command::fingerprint() const {
  std::map<fs::path, fs::file_time_type> times{{dir, fs::last_write_time(dir)}};
  for (const auto& entry : fs::recursive_directory_iterator(dir)) {
    times[entry.path()] = entry.last_write_time();
  }
  return times;
}

}  // namespace stepkeep::test
