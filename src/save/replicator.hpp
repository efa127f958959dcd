#pragma once

#include <condition_variable>
#include <thread>

#include "base/reporter.hpp"
#include "ranks/coordinator.hpp"
#include "store/repository.hpp"

namespace stepkeep {

/// Decides which checkpoints the mirror still lacks, and copies them, newest first, on a thread of
/// its own. Failures become events. Without a mirror it does nothing.
///
/// Each `catch_up` starts a pass, which every rank takes: the main one chooses a checkpoint, each
/// uploads a share of its files, and the main one publishes it, until nothing is left.
class Replicator {
 public:
  Replicator(const Settings& settings, const Environment& environment, Repository& repository,
             Coordinator& ranks, Reporter& reporter)
      : settings_(settings),
        environment_(environment),
        repository_(repository),
        ranks_(ranks),
        reporter_(reporter) {}

  /// From any thread. Every rank must ask equally often.
  void catch_up();
  /// Waits for the passes, and says so if they outlast `timeout_seconds`. After that, or an
  /// interrupt, it does not wait for them again.
  void wait(const std::function<void()>& interrupt);
  /// Ends the thread. If it `waits` first, it does not outwait a busy server.
  void stop(bool waits);
  /// For the main rank: the longest that an upload has taken, or 0.
  [[nodiscard]] double slowest_seconds() const { return slowest_seconds_; }

 private:
  struct Failures;

  void work(const std::stop_token& stop);
  void run_pass(const std::stop_token& stop);

  // On the main rank.
  std::optional<Entry> choose_next();
  void copy_exports();
  void tidy_mirror(const Catalog& local, const Catalog& remote);
  /// Handles the current exception, and pauses if the server is busy.
  void note_failure(Failures& failures, const std::optional<Entry>& entry,
                    const std::stop_token& stop);

  const Settings& settings_;
  const Environment& environment_;
  Repository& repository_;
  Coordinator& ranks_;
  Reporter& reporter_;

  // The thread has these to itself.
  std::set<std::string> uploaded_;  ///< Ids, since the last rollback.
  std::set<std::string> damaged_;
  std::size_t rollbacks_ = 0;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::atomic<std::int64_t> passes_left_ = 0;
  std::atomic<bool> is_stopping_ = false;
  bool has_waited_in_vain_ = false;
  std::atomic<double> slowest_seconds_ = 0;
  std::jthread thread_;
};

}  // namespace stepkeep
