#pragma once

#include <deque>
#include <optional>

namespace stepkeep {

/// For `max_overhead`: measures what a save costs the loop, and says when the next is affordable.
///
/// The cost is the stall, and the time by which the steps that run beside the save are slower than
/// the others. Times are seconds on any steady clock.
class OverheadBudget {
 public:
  explicit OverheadBudget(double share) : share_(share) {}

  /// At each step's end, before any save. `is_saving` says whether one is still under way.
  void step_ended(double now, bool is_saving);
  /// For each save, whatever its trigger, with the times at which the loop stopped and went on.
  void stalled(double from, double to);
  /// Says yes once, and not again before `answered`.
  bool is_time(double now);
  void answered() { has_asked_ = false; }

 private:
  struct Save {
    double stall = 0;
    double slowdown = 0;  ///< By the noise of the steps, it may be negative.
  };

  double share_;
  std::optional<double> last_step_end_;
  double stall_in_step_ = 0;
  bool is_step_disturbed_ = false;
  std::deque<double> plain_steps_;  ///< The lengths of the last that ran beside no save.
  std::deque<Save> saves_;          ///< The last few.
  double last_save_ = 0;
  bool has_plain_step_ = false;  ///< Since the last save.
  bool has_asked_ = false;
};

}  // namespace stepkeep
