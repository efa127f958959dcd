#include "fail.hpp"
#include "run/run.hpp"
#include "settings/validate.hpp"

namespace stepkeep {

using Phase = Schedule::Phase;

Checkpointer::Run::Run(Settings given, Environment outside)
    : settings(validated(std::move(given))),
      environment(std::move(outside)),
      reporter(settings.quiet),
      saver(settings, environment, reporter, interrupt),
      schedule_(settings) {
  if (settings.stop_after_seconds) {
    deadline_.emplace(environment.now(), *settings.stop_after_seconds);
  }
}

void Checkpointer::Run::require_training(std::string_view hook) const {
  if (!training_) fail(ErrorCode::invalid_use, hook, " needs on_train_begin to be called first");
}

Start Checkpointer::Run::train_begin() {
  if (training_) fail(ErrorCode::invalid_use, "on_train_begin was called twice");
  items.require_valid(scope());
  try {
    signals_.emplace(settings.signals);  // First, so that a signal during a long restore counts.
    require_free_names(saver.folder(), settings.dir, settings.name);
    auto start = chosen_start_ ? *chosen_start_ : resume();
    settle_origin();
    saver.folder().update_pointer(settings.pointer);
    if (start.path.empty() && std::ranges::count(settings.at_steps, 0) > 0) {
      start_save(0, {}, Occasion::call);
    }
    training_ = true;
    stopped_ = loop_fences_ = prepared_ = false;
    return start;
  } catch (...) {
    close();
    throw;
  }
}

void Checkpointer::Run::before_optimizer_step() {
  require_training("on_before_optimizer_step");
  saver.end_overlap();
  loop_fences_ = true;
  schedule_.update_began();
}

/// Hears that the live weights are those of `step`, perhaps before that step's end.
void Checkpointer::Run::weights_reach(Step step) {
  if (!training_ || step <= schedule_.step()) return;
  saver.spoil_overlap();
  schedule_.update_began();
}

/// Not before the first step has ended, which creates most optimizer state.
void Checkpointer::Run::prepare_first_save() {
  prepared_ = true;
  const bool saves_in_mid_run = settings.every_steps || settings.every_epochs ||
                                settings.every_seconds || settings.keep_best ||
                                !settings.at_steps.empty();
  if (!saves_in_mid_run && !deadline_) return;
  auto captured = items.capture(scope());
  if (deadline_) {
    std::uint64_t bytes = 0;
    for (const auto& item : captured) bytes += total_bytes(item.state.tensors);
    guessed_save_seconds_ = deadline_->guess_save_seconds(bytes);
  }
  if (saves_in_mid_run && settings.mode != Mode::sync) saver.warm_up(std::move(captured));
}

Control Checkpointer::Run::step_end(Step step) {
  require_training("on_step_end");
  settle_origin();
  weights_reach(step);
  schedule_.step_ended(step);
  if (!prepared_ && schedule_.has_trained()) prepare_first_save();
  if (!metrics_.empty()) {
    metrics_.erase(metrics_.begin(), metrics_.lower_bound(step));
    // Metrics that came before their step's end.
    const auto early = metrics_.find(step);
    if (early != metrics_.end() && schedule_.phase() == Phase::between_updates) {
      take_metrics(step, early->second);
    }
  }
  return poll();
}

Control Checkpointer::Run::evaluation(Step step, const Metrics& metrics) {
  static_cast<void>(dump_json(encode_metrics(metrics)));  // Refuses names that cannot be stored.
  weights_reach(step);
  if (step <= schedule_.step() && (unsettled_ || schedule_.is_disowned())) {
    reporter.post({.kind = Event::Kind::skipped,
                   .step = step,
                   .message = "metrics are not recorded for weights that were loaded in mid-run"});
  } else {
    if (step >= schedule_.step()) {
      for (const auto& [name, value] : metrics) metrics_[step][name] = value;
    }
    if (step <= schedule_.step() || saver.holds(step)) take_metrics(step, metrics);
  }
  return training_ ? poll() : Control{};
}

/// The best weights are kept whether their metric comes before their save, after it, or without it.
void Checkpointer::Run::take_metrics(Step step, const Metrics& metrics) {
  const bool is_live = training_ && step == schedule_.step() && schedule_.has_trained() &&
                       schedule_.phase() == Phase::between_updates;
  if (!is_live || saver.holds(step)) {
    saver.add_metrics(step, metrics);
  } else if (saver.would_rank(metrics)) {
    schedule_.request();
  }
}

Control Checkpointer::Run::epoch_end() {
  require_training("on_epoch_end");
  schedule_.epoch_ended();
  return poll();
}

Control Checkpointer::Run::poll() {
  require_training("poll");
  saver.end_overlap_if_copied();
  if (save_requested && save_requested.exchange(false)) schedule_.request();
  if (settings.every_seconds) schedule_.clock_reads(environment.now());
  if (schedule_.take_due() && !saver.holds(schedule_.step())) {
    start_save(schedule_.step(), {}, Occasion::trigger);
  }
  if (schedule_.phase() != Phase::between_updates || !(stopped_ || must_stop())) return {};
  stopped_ = secure_step(Occasion::call);
  return {.stop = stopped_};
}

bool Checkpointer::Run::must_stop() {
  if (signals_ && signals_->received()) return true;
  if (!deadline_) return false;
  const auto timed = saver.slowest_seconds();
  return deadline_->is_near(environment.now(), timed > 0 ? timed : guessed_save_seconds_);
}

void Checkpointer::Run::train_end() {
  try {
    finish();
  } catch (...) {
    if (saver.is_idle()) close();  // If not, the caller has interrupted the wait.
    throw;
  }
  close();
  saver.throw_unresolved();
}

void Checkpointer::Run::finish() {
  if (settings.save_final && !secure_step(Occasion::call)) return;
  const bool finished =
      !stopped_ || (settings.total_steps && schedule_.step() >= settings.total_steps);
  if (settings.export_as == ExportType::none || !training_ || !finished) return;
  if (schedule_.is_disowned()) {
    reporter.post({.kind = Event::Kind::skipped,
                   .step = schedule_.step(),
                   .message = "no export, as the live weights are not this step's"});
  } else if (schedule_.step() > 0) {
    export_weights({});
  }
}

void Checkpointer::Run::failure() {
  schedule_.disown_step();
  close();
}

void Checkpointer::Run::close() {
  saver.release();
  if (signals_ && signals_->received() && !stopped_) {
    reporter.post({.message = "a signal to stop was caught, but no later hook could answer it"});
  }
  signals_.reset();
  training_ = false;
  chosen_start_.reset();
}

}  // namespace stepkeep
