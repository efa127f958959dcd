#pragma once

#include "policy/overhead.hpp"
#include "run/loop_state.hpp"
#include "run/request_box.hpp"
#include "save/saves.hpp"

namespace stepkeep {

/// Turns the time into requests: for `every_seconds` and its like, `max_overhead` and
/// `stop_after_seconds`. It belongs to the trainer's thread.
class Timers {
 public:
  /// `stop_after_seconds` counts from here.
  Timers(const Settings& settings, const Environment& environment, const Coordinator& ranks,
         LoopState& state, Saves& saves, RequestBox& requests);

  void training_began();
  void step_ended();
  /// Lets the deadline guess how long a save takes, until one has been timed.
  void note_state_bytes(std::uint64_t bytes);
  /// The ranks have agreed on a save.
  void save_granted();
  /// A save has stalled the loop from `began` until now.
  void stalled(double began);

  /// For the main rank: asks for the saves whose time has come.
  void ask_for_due_saves();
  /// Asks to stop if the last save might otherwise end too late.
  void ask_to_stop_if_late();

 private:
  const Settings& settings_;
  const Environment& environment_;
  const Coordinator& ranks_;
  LoopState& state_;
  Saves& saves_;
  RequestBox& requests_;
  std::optional<Deadline> deadline_;
  std::optional<OverheadBudget> overhead_;  ///< On the main rank.
  double guessed_save_seconds_ = 0;
};

}  // namespace stepkeep
