#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace stepkeep::cli {

/// A program, and all that it starts. They end with this object, also those that have left its
/// process group or lost their parent. No other process is touched.
class ChildProcess {
 public:
  /// It reads no input, and both of its outputs go to `log`. Throws Error{invalid_use} if it cannot
  /// be started.
  ChildProcess(std::vector<std::string> command,
               const std::map<std::string, std::string>& variables,
               const std::filesystem::path& log);
  ~ChildProcess();
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;

  /// Empty while it runs. Then how it has failed, such as "exit status 3", or an empty string.
  std::optional<std::string> outcome();

 private:
  /// Kills the descendants, and collects those that have ended. Returns whether any were found. It
  /// is SIGKILL, and parents go first, so that neither a handler nor a script's next line runs.
  [[nodiscard]] bool kill_all() const;

  std::set<pid_t> earlier_children_;
  pid_t id_ = 0;
  std::optional<std::string> outcome_;
};

}  // namespace stepkeep::cli
