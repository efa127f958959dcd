#include "run/timers.hpp"

namespace stepkeep {

Timers::Timers(const Settings& settings, const Environment& environment, const Coordinator& ranks,
               LoopState& state, Saves& saves, RequestBox& requests)
    : settings_(settings),
      environment_(environment),
      ranks_(ranks),
      state_(state),
      saves_(saves),
      requests_(requests) {
  if (settings.stop_after_seconds)
    deadline_.emplace(environment.now(), *settings.stop_after_seconds);
}

void Timers::training_began() {
  if (settings_.max_overhead && ranks_.is_main()) overhead_.emplace(*settings_.max_overhead);
}

void Timers::step_ended() {
  if (overhead_) overhead_->step_ended(environment_.now(), !saves_.queue.is_idle());
}

void Timers::note_state_bytes(std::uint64_t bytes) {
  if (deadline_) guessed_save_seconds_ = deadline_->guess_save_seconds(bytes);
}

void Timers::save_granted() {
  if (overhead_) overhead_->answered();
}

void Timers::stalled(double began) {
  if (overhead_) overhead_->stalled(began, environment_.now());
}

void Timers::ask_for_due_saves() {
  if (!state_.timed_schedule().has_timer() && !state_.local_schedule.has_timer() && !overhead_)
    return;
  const auto now = environment_.now();
  if (state_.schedule.is_time(now)) requests_.ask_for_save();
  if (state_.automatic_schedule.is_time(now)) requests_.ask_for_automatic_save();
  if (state_.local_schedule.is_time(now)) requests_.ask_for_local_save();
  if (overhead_ && overhead_->is_time(now))
    settings_.local_dir.empty() ? requests_.ask_for_save() : requests_.ask_for_local_save();
}

void Timers::ask_to_stop_if_late() {
  if (!deadline_) return;
  const auto timed = saves_.record.slowest_seconds();
  const auto save_seconds = (timed > 0 ? timed : guessed_save_seconds_) +
                            saves_.uploads.slowest_seconds(guessed_save_seconds_);
  const int stretches = ranks_.is_alone() ? 1 : 3;  // The ranks agree on a step that lies ahead.
  if (deadline_->is_near(environment_.now(), save_seconds, stretches)) requests_.ask_to_stop();
}

}  // namespace stepkeep
