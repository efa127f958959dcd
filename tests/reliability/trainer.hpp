#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace stepkeep::test {

/// The program trainer.cpp, with pipes to its input and output. It is killed with this object.
class Trainer {
 public:
  explicit Trainer(std::vector<std::string> arguments) {
    std::array<int, 2> in{};
    std::array<int, 2> out{};
    if (pipe2(in.data(), O_CLOEXEC) != 0 || pipe2(out.data(), O_CLOEXEC) != 0) fail(errno);
    posix_spawn_file_actions_t actions{};
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, in[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, out[1], STDOUT_FILENO);
    arguments.insert(arguments.begin(), STEPKEEP_TRAINER);
    std::vector<char*> words(arguments.size() + 1);
    for (std::size_t i = 0; i < arguments.size(); ++i) words[i] = arguments[i].data();
    const int result = posix_spawn(&id_, words[0], &actions, nullptr, words.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(in[0]);
    close(out[1]);
    input_ = in[1];
    output_ = out[0];
    if (result != 0) fail(result);
  }
  ~Trainer() {
    kill();
    close(input_);
    close(output_);
  }
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  [[nodiscard]] pid_t id() const { return id_; }

  /// The next line that it prints. Empty once it has ended.
  [[nodiscard]] std::string read_line() const {
    std::string line;
    for (char c = 0; read(output_, &c, 1) == 1 && c != '\n';) line += c;
    return line;
  }

  /// Returns whether the signal was what ended it.
  bool kill() {
    if (id_ == 0) return false;
    ::kill(id_, SIGKILL);
    int status = 0;
    waitpid(std::exchange(id_, 0), &status, 0);
    return WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
  }

 private:
  [[noreturn]] static void fail(int cause) {
    throw std::system_error(cause, std::generic_category(), STEPKEEP_TRAINER);
  }

  pid_t id_ = 0;
  int input_ = -1;
  int output_ = -1;
};

}  // namespace stepkeep::test
