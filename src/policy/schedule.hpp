#pragma once

// When to save. Times are seconds on any steady clock.

#include <cstdint>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "stepkeep/settings.hpp"

namespace stepkeep {

/// Says when a trigger has fired.
class Schedule {
 public:
  explicit Schedule(const Settings& settings);
  /// The schedule of the saves that go to the fast tier only.
  static Schedule local(const Settings& settings);
  /// The schedule of the saves that the program has not asked for.
  static Schedule automatic(const Settings& settings);

  void add_steps(const std::vector<Step>& steps) {
    listed_steps_.insert(steps.begin(), steps.end());
  }
  [[nodiscard]] bool has_timer() const { return every_seconds_.has_value(); }

  /// Forgets what was due.
  void restart(double now);
  void step_reached(Step before, Step step);
  void epoch_reached(std::int64_t epoch) { due_ |= every_epochs_ && epoch % *every_epochs_ == 0; }
  void request() { due_ = true; }
  /// The save that was due has not been made, and is due again at the next step.
  void postpone() { is_postponed_ = true; }
  /// Whether `every_seconds` have passed since the last save began, or this last answered yes.
  bool is_time(double now);
  void save_began(double now) { last_save_ = now; }
  /// Whether a trigger has fired since the last time that this answered yes.
  bool take_due() { return std::exchange(due_, false); }

 private:
  Schedule() = default;

  std::optional<Step> every_steps_;
  std::optional<std::int64_t> every_epochs_;
  std::optional<double> every_seconds_;
  std::set<Step> listed_steps_;  ///< With the final step.
  bool due_ = false;
  bool is_postponed_ = false;
  double last_save_ = 0;
};

/// Says when to stop so that the last save still ends within `stop_after_seconds`.
class Deadline {
 public:
  Deadline(double start, double limit) : end_(start + limit), limit_(limit) {}

  /// Whether so many more stretches of training, and then the saves, might not fit.
  /// `save_seconds` is how long one save takes.
  bool is_near(double now, double save_seconds, int stretches);

  /// A cautious `save_seconds` for a run that has not yet timed a save.
  [[nodiscard]] double guess_save_seconds(std::uint64_t bytes) const;

 private:
  double end_;
  double limit_;
  std::optional<double> last_asked_;
  double longest_stretch_ = 0;
};

}  // namespace stepkeep
