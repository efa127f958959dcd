#include "cli/rehearse/child_process.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <sstream>
#include <thread>

#include "io/disk.hpp"

namespace stepkeep::cli {
namespace {

/// From each process to its children.
std::map<pid_t, std::set<pid_t>> process_tree() {
  std::map<pid_t, std::set<pid_t>> children;
  for (const auto& name : Disk().list("/proc")) {
    const auto id = parse_digits(name);
    std::string stat;
    if (!id || !std::getline(std::ifstream(cat("/proc/", name, "/stat")), stat, '\0')) continue;
    // "ID (NAME) STATE PARENT ...", where the name may hold anything.
    char state = 0;
    pid_t parent = 0;
    std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent;
    children[parent].insert(static_cast<pid_t>(*id));
  }
  return children;
}

std::vector<char*> null_terminated(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](auto& word) { return word.data(); });
  return pointers;
}

}  // namespace

ChildProcess::ChildProcess(std::vector<std::string> command,
                           const std::map<std::string, std::string>& variables, const Path& log)
    : earlier_children_(process_tree()[::getpid()]) {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);  // Orphans then become children of this process.
  std::signal(SIGCHLD, SIG_DFL);       // If it were ignored, exit statuses would be lost.
  std::vector<std::string> environment;
  for (char* const* each = environ; *each != nullptr; ++each) {
    const std::string entry = *each;
    if (!variables.contains(entry.substr(0, entry.find('=')))) environment.push_back(entry);
  }
  for (const auto& [name, value] : variables) environment.push_back(cat(name, '=', value));

  posix_spawn_file_actions_t files{};
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log.c_str(),
                                   O_WRONLY | O_CREAT | O_APPEND, 0666);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  // In a session of its own, so that Ctrl-C reaches only this process, which then ends it.
  posix_spawnattr_t attributes{};
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  const int error =
      ::posix_spawnp(&id_, command.at(0).c_str(), &files, &attributes,
                     null_terminated(command).data(), null_terminated(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) {
    fail(ErrorCode::invalid_use, "cannot run ", quote(command[0]), ": ",
         std::generic_category().message(error));
  }
}

ChildProcess::~ChildProcess() {
  best_effort([&] {
    while (kill_all()) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  });
}

bool ChildProcess::kill_all() const {
  auto tree = process_tree();
  std::vector<pid_t> found;
  std::ranges::set_difference(tree[::getpid()], earlier_children_, std::back_inserter(found));
  bool is_any_left = false;
  for (std::size_t i = 0; i < found.size(); ++i) {
    const auto id = found[i];
    std::ranges::copy(tree[id], std::back_inserter(found));
    is_any_left |= ::kill(id, SIGKILL) == 0;  // One that another user owns cannot be waited for.
    ::waitpid(id, nullptr, WNOHANG);
  }
  return is_any_left;
}

std::optional<std::string> ChildProcess::outcome() {
  int status = 0;
  if (outcome_ || ::waitpid(id_, &status, WNOHANG) != id_) return outcome_;
  if (WIFSIGNALED(status)) return outcome_ = cat("signal ", WTERMSIG(status));
  return outcome_ = status == 0 ? "" : cat("exit status ", WEXITSTATUS(status));
}

}  // namespace stepkeep::cli
