#pragma once

#include <condition_variable>
#include <exception>
#include <functional>

#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "ranks/team.hpp"

namespace stepkeep {

/// What a clock, a signal or a request asks for.
struct Wishes {
  bool save = false;
  bool stop = false;
};

/// Makes a wish that one rank has come true at the same step on all.
///
/// A thread on each rank watches for wishes, its own and the others'. It then names a step a little
/// ahead, which its trainer will not pass without the result, and the latest named step wins. So a
/// trainer waits only if it outruns the ballot, and otherwise never touches the store.
///
/// A stop need not wait for the end of an evaluation: the ranks also name a `poll` in that way, and
/// stop there if every one of them reaches it soon.
class Ballot {
 public:
  /// `sense` is called on the ballot's thread. A wish to stop must last; one to save is taken.
  Ballot(Team& team, std::function<Wishes()> sense, const std::function<void()>& interrupt,
         double timeout_seconds);

  // For the trainer's thread. They throw what has gone wrong on the ballot's.

  /// For each new step. Returns what is to be done now.
  Wishes step_ended();
  /// For each `poll` between two updates. Returns whether to stop now.
  bool polled(std::int64_t epoch);

 private:
  void watch(const std::stop_token& stop);
  void vote(Wishes own, const std::stop_token& stop);
  void gather_in_a_poll(std::int64_t poll, Step step, const std::stop_token& stop);
  Json meet(std::string_view call, const Json& facts, const Team::Decide& decide,
            const std::stop_token& stop);
  template <class Ready>
  void hold_trainer(std::unique_lock<std::mutex>& lock, const Ready& ready);

  Team& team_;
  std::function<Wishes()> sense_;
  const std::function<void()>& interrupt_;
  double patience_seconds_;  ///< For the ranks to reach a poll.
  double began_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  Step step_ = 0;  ///< Counts the step ends since `began_`, so a rollback does not move it back.

  std::int64_t polls_ = 0;  ///< Since that step's end.
  std::optional<Step> step_fence_;
  std::optional<std::int64_t> poll_fence_;
  std::optional<std::int64_t> paused_in_epoch_;  ///< Set while the trainer is at the poll fence.
  std::optional<Step> polls_tried_at_;
  std::optional<Step> stop_at_;
  std::multiset<Step> save_at_;
  bool stop_in_this_poll_ = false;
  std::exception_ptr failure_;
  std::jthread watcher_;  ///< Last, so that it ends before the rest is destroyed.
};

}  // namespace stepkeep
