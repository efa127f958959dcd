#pragma once

// When to save. Times are seconds on any steady clock.

#include <cstdint>
#include <optional>
#include <vector>

#include "stepkeep/settings.hpp"

namespace stepkeep {

/// Follows the loop's hooks, and says when a trigger has fired.
class Schedule {
 public:
  enum class Phase : std::uint8_t {
    between_updates,  ///< The only phase whose state resumes exactly.
    accumulating,     ///< The weights are those of `step`, but the data has moved on.
    updating,         ///< The optimizer may have changed some weights.
  };

  explicit Schedule(const Settings& settings);

  /// The live state is now that of `step`, and needs no save until training moves on.
  void start(Step step, std::int64_t epoch, double now);
  /// The live state must not be saved as `step`: it no longer is that step's.
  void disown_step() { standing_ = Standing::disowned; }

  void update_began() { phase_ = Phase::updating; }
  /// Throws Error{invalid_use} if `step` goes backwards.
  void step_ended(Step step);
  /// The caller has saved `step` itself, perhaps before that step's end or in place of it.
  void step_saved(Step step);
  void epoch_ended();
  /// Another callback has thrown, and may have left its part of the current step half done.
  void callback_failed() { is_unfinished_ = true; }
  void request() { due_ = true; }
  /// The save that was due has not been made, and is due again at the next step.
  void postpone() { is_postponed_ = true; }
  /// Whether `every_seconds` have passed since the last save began, or this last answered yes.
  bool is_time(double now);
  void save_began(double now) { last_save_ = now; }

  /// Whether a trigger has fired since the last time that this answered yes. A trigger that fires
  /// in mid-update waits for the update's end.
  bool take_due();

  [[nodiscard]] Step step() const { return step_; }
  [[nodiscard]] std::int64_t epoch() const { return epoch_; }
  [[nodiscard]] Phase phase() const { return phase_; }
  /// Whether training has produced the live state, so that a save would record something new.
  [[nodiscard]] bool has_trained() const { return standing_ == Standing::trained; }
  [[nodiscard]] bool is_unfinished() const { return is_unfinished_; }
  [[nodiscard]] bool is_disowned() const { return standing_ == Standing::disowned; }

 private:
  enum class Standing : std::uint8_t { as_started, trained, disowned };

  [[nodiscard]] bool triggers_between(Step after, Step last) const;

  std::optional<Step> every_steps_;
  std::optional<std::int64_t> every_epochs_;
  std::optional<double> every_seconds_;
  std::vector<Step> listed_steps_;  ///< Sorted, with the final step.

  Step step_ = 0;
  std::int64_t epoch_ = 0;
  Phase phase_ = Phase::between_updates;
  Standing standing_ = Standing::as_started;
  bool due_ = false;
  bool is_postponed_ = false;
  bool is_unfinished_ = false;
  bool end_awaited_ = false;  ///< `step_saved` has reached the step before `step_ended` did.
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
