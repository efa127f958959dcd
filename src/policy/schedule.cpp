#include "policy/schedule.hpp"

#include <algorithm>
#include <utility>

#include "fail.hpp"

namespace stepkeep {

Schedule::Schedule(const Settings& settings)
    : every_steps_(settings.every_steps),
      every_epochs_(settings.every_epochs),
      every_seconds_(settings.every_seconds),
      listed_steps_(settings.at_steps) {
  if (settings.total_steps && settings.save_final) listed_steps_.push_back(*settings.total_steps);
  std::ranges::sort(listed_steps_);
}

void Schedule::start(Step step, std::int64_t epoch, double now) {
  step_ = step;
  epoch_ = epoch;
  phase_ = Phase::between_updates;
  standing_ = Standing::as_started;
  due_ = is_postponed_ = is_unfinished_ = end_awaited_ = false;
  last_save_ = now;
}

void Schedule::step_ended(Step step) {
  if (step < step_) {
    fail(ErrorCode::invalid_use, "step ", step, " was reported, but the run is at step ", step_,
         "; count on from the step that on_train_begin or restore returned");
  }
  if (!std::exchange(end_awaited_, false) && step == step_) {
    phase_ = Phase::accumulating;
    return;
  }
  due_ |= std::exchange(is_postponed_, false) || triggers_between(step_, step);
  is_unfinished_ = false;
  step_ = step;
  phase_ = Phase::between_updates;
  standing_ = Standing::trained;
}

void Schedule::step_saved(Step step) {
  if (step <= step_) return;
  // A loop that reports no steps may train on unseen, so its state is never saved unasked.
  const auto standing = has_trained() ? Standing::trained : Standing::as_started;
  step_ended(step);
  standing_ = standing;
  end_awaited_ = true;
}

/// A loop that reports only some steps still saves, at the first one past each trigger.
bool Schedule::triggers_between(Step after, Step last) const {
  if (every_steps_ && last / *every_steps_ > after / *every_steps_) return true;
  const auto next_listed = std::ranges::upper_bound(listed_steps_, after);
  return next_listed != listed_steps_.end() && *next_listed <= last;
}

void Schedule::epoch_ended() {
  ++epoch_;
  // A run that resumes at an epoch's last step repeats that epoch's end, but not its save.
  const bool repeated = standing_ == Standing::as_started && phase_ == Phase::between_updates;
  due_ |= every_epochs_ && epoch_ % *every_epochs_ == 0 && !repeated;
}

bool Schedule::is_time(double now) {
  if (!every_seconds_ || now - last_save_ < *every_seconds_) return false;
  last_save_ = now;
  return true;
}

bool Schedule::take_due() {
  return phase_ == Phase::between_updates && has_trained() && std::exchange(due_, false);
}

bool Deadline::is_near(double now, double save_seconds, int stretches) {
  longest_stretch_ = std::max(longest_stretch_, now - last_asked_.value_or(now));
  last_asked_ = now;
  // Room for two saves: one may be in flight when the last is due.
  return now + stretches * longest_stretch_ + 2 * save_seconds >= end_;
}

double Deadline::guess_save_seconds(std::uint64_t bytes) const {
  constexpr double slow_disk_bytes_per_second = 200e6;
  // Capped, so that a guess never takes more than half of the time from training.
  return std::min(0.5 + static_cast<double>(bytes) / slow_disk_bytes_per_second, limit_ / 4);
}

}  // namespace stepkeep
