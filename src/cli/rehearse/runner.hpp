#pragma once

#include "base/fail.hpp"
#include "base/signals.hpp"
#include "policy/history.hpp"
#include "run/rehearsal.hpp"

namespace stepkeep::cli {

/// A live object that a Python program has not tracked.
struct Untracked {
  std::string what;
  std::int64_t rank = 0;
  std::string start;  ///< A digest of its state when training began, or empty.

  auto operator<=>(const Untracked&) const = default;
};

/// What one run of the program has left.
struct Trial {
  std::map<Step, Entry> checkpoints;  ///< The complete ones that it has saved itself.
  std::set<Untracked> untracked;
  std::filesystem::path log;
  std::optional<Step> epoch_end{};  ///< The first epoch's last step.

  [[nodiscard]] Step last_step() const {
    return checkpoints.empty() ? 0 : checkpoints.rbegin()->first;
  }
};

/// Runs the program in a scratch folder. Its errors are Error{invalid_use}, and come after the tail
/// of the program's output has been printed.
class Runner {
 public:
  /// Without `keep`, the folder is a temporary one, and goes with this object.
  Runner(std::vector<std::string> command, RehearsalPlan plan, const std::string& keep);
  ~Runner();
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  /// Comes first, and once. The resumed runs go as far as its last checkpoint.
  const Trial& run_unbroken();
  /// Runs a new process on the unbroken run's folder as it was at `step`, which must be no later
  /// than in the call before.
  Trial resume_from(Step step, const std::string& name);
  /// Frees the disk space of a resumed run, unless it is to be kept.
  void discard(const Trial& trial) const;
  /// Throws after Ctrl-C.
  void require_not_interrupted() const;

  template <class... Parts>
  [[noreturn]] static void refuse(const Trial& trial, const Parts&... cause) {
    print_tail(trial.log);
    fail(ErrorCode::invalid_use, cause...);
  }

 private:
  Trial run(const std::string& name, std::optional<Step> from);
  /// Returns how the program has failed, or an empty string.
  [[nodiscard]] std::string wait_for_program(const std::filesystem::path& notes,
                                             const std::filesystem::path& log) const;
  /// Moves the run folder's checkpoints of later steps than `step` to where `trial` keeps its own.
  void move_out_after(Step step, Trial& trial) const;
  static void print_tail(const std::filesystem::path& log);

  SignalWatch signals_{{"SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"}};
  std::vector<std::string> command_;
  RehearsalPlan plan_;
  bool keeps_;
  std::filesystem::path root_;
  /// Every run has the same, as state may hold a path, and a resume may look at earlier
  /// checkpoints.
  std::filesystem::path dir_;
  std::string overrides_;
  Trial unbroken_;
};

}  // namespace stepkeep::cli
