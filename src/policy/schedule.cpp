#include "policy/schedule.hpp"

#include <algorithm>
#include <utility>

#include "settings/validate.hpp"

namespace stepkeep {

Schedule::Schedule(const Settings& settings)
    : every_steps_(settings.every_steps),
      every_epochs_(settings.every_epochs),
      every_seconds_(has_automatic_timer(settings) ? std::nullopt : timer_seconds(settings)) {
  add_steps(settings.at_steps);
  if (settings.total_steps && settings.save_final) listed_steps_.insert(*settings.total_steps);
}

Schedule Schedule::local(const Settings& settings) {
  Schedule schedule;
  schedule.every_steps_ = settings.local_every_steps;
  schedule.every_seconds_ = settings.local_every_seconds;
  return schedule;
}

Schedule Schedule::automatic(const Settings& settings) {
  Schedule schedule;
  schedule.every_steps_ = settings.export_every_steps;
  if (has_automatic_timer(settings)) schedule.every_seconds_ = timer_seconds(settings);
  return schedule;
}

void Schedule::restart(double now) {
  due_ = is_postponed_ = false;
  last_save_ = now;
}

/// A loop that reports only some steps still saves, at the first one past each trigger.
void Schedule::step_reached(Step before, Step step) {
  const auto next_listed = listed_steps_.upper_bound(before);
  due_ |= std::exchange(is_postponed_, false) ||
          (every_steps_ && step / *every_steps_ > before / *every_steps_) ||
          (next_listed != listed_steps_.end() && *next_listed <= step);
}

bool Schedule::is_time(double now) {
  if (!every_seconds_ || now - last_save_ < *every_seconds_) return false;
  last_save_ = now;
  return true;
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
