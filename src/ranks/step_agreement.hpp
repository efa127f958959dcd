#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "ranks/coordinator.hpp"

namespace stepkeep {

/// What a clock, a signal or a request asks for.
struct Requests {
  bool save = false;
  bool stop = false;
  bool local_save = false;
  bool automatic_save = false;
  bool save_before_signal = false;  ///< A rank holds a signal back until the step is durable.

  [[nodiscard]] bool any() const {
    return save || stop || local_save || automatic_save || save_before_signal;
  }
  Requests operator|(const Requests& other) const {
    return {save || other.save, stop || other.stop, local_save || other.local_save,
            automatic_save || other.automatic_save, save_before_signal || other.save_before_signal};
  }
};

/// Makes all ranks act at the same step on a request that only one of them has had.
///
/// A thread on each rank watches for requests, its own and the others'. The threads then vote: each
/// proposes a step a little ahead of its trainer, and the latest wins. A trainer waits only if it
/// reaches its own proposal before the result is in, and otherwise never touches the store.
///
/// A stop need not wait for the end of an evaluation: the ranks also agree on a `poll` in that way,
/// and stop there if every one of them reaches it soon.
class StepAgreement {
 public:
  /// `sense` is called on the voting thread. It reports a stop for good, and a save once.
  StepAgreement(Coordinator& ranks, std::function<Requests()> sense,
                const std::function<void()>& interrupt, double timeout_seconds);

  // For the trainer's thread. They throw what has gone wrong on the voting thread.

  /// For each new step. Returns what is to be done now.
  Requests step_ended();
  /// For each `poll` between two updates. Returns whether to stop now.
  bool polled(std::int64_t epoch);

 private:
  void watch(const std::stop_token& stop);
  void vote(Requests own, const std::stop_token& stop);
  void try_to_stop_in_poll(std::int64_t poll, Step step, const std::stop_token& stop);
  template <class Ready>
  void pause_trainer(std::unique_lock<std::mutex>& lock, const Ready& ready);

  Coordinator& ranks_;
  std::function<Requests()> sense_;
  const std::function<void()>& interrupt_;
  double patience_seconds_;  ///< For the ranks to reach a poll.
  double began_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  Step step_ = 0;  ///< Counts the step ends since `began_`, so a rollback does not move it back.

  std::int64_t polls_ = 0;  ///< Since that step's end.
  std::optional<Step> pause_at_step_;
  std::optional<std::int64_t> pause_at_poll_;
  std::optional<std::int64_t> paused_in_epoch_;  ///< Set while the trainer waits at that poll.
  std::optional<Step> polls_tried_at_;
  std::optional<Step> stop_at_;
  std::multimap<Step, Requests> save_at_;
  bool stop_in_this_poll_ = false;
  std::exception_ptr failure_;
  std::jthread watcher_;  ///< Last, so that it ends before the rest is destroyed.
};

}  // namespace stepkeep
