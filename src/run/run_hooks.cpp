#include "fail.hpp"
#include "format/keywords.hpp"
#include "ranks/same_folder.hpp"
#include "run/run.hpp"
#include "settings/validate.hpp"

namespace stepkeep {

using Phase = Schedule::Phase;

Checkpointer::Run::Run(Settings given, Environment outside)
    : settings(validated(std::move(given))),
      environment(std::move(outside)),
      reporter(settings.quiet),
      team(settings, interrupt.check),
      saver(settings, environment, team, reporter, interrupt),
      schedule_(settings),
      metric_watch_(settings) {
  if (settings.stop_after_seconds) {
    deadline_.emplace(environment.now(), *settings.stop_after_seconds);
  }
}

void Checkpointer::Run::require_training(std::string_view hook) const {
  if (!training_) fail(ErrorCode::invalid_use, hook, " needs on_train_begin to be called first");
}

void Checkpointer::Run::join_world(World world) {
  if (training_) fail(ErrorCode::invalid_use, "join must come before on_train_begin");
  saver.release();
  team.join(std::move(world));
  reporter.set_quiet(settings.quiet || !team.is_main());
}

void Checkpointer::Run::track(const std::string& name, std::shared_ptr<Stateful> item,
                              std::optional<Sharing> sharing) {
  items.add(name, std::move(item), sharing);
  // For a program that calls no hook. One that does may still load its weights before the start.
  if (settings.trainable_only) items.note_starting_weights(name, threads());
}

void Checkpointer::Run::note_starting_weights(const Scope& wanted) {
  if (has_begun_ || !wanted.trainable_only) return;
  for (const auto& name : items.names({})) items.note_starting_weights(name, threads());
}

void Checkpointer::Run::report_warnings(Stage stage) {
  for (auto& warning : items.warnings(scope(), stage))
    reporter.post({.message = std::move(warning)});
}

Start Checkpointer::Run::train_begin() {
  if (training_) fail(ErrorCode::invalid_use, "on_train_begin was called twice");
  items.require_valid(scope());
  try {
    signals_.emplace(settings.signals);  // First, so that a signal during a long restore counts.
    saver.wait();
    note_starting_weights(scope());
    team.on_main("on_train_begin", terms(scope()), [&] {
      saver.keeper().mirror();  // A new one, which reads the bucket afresh.
      require_free_names(saver.keeper().whole_run(), settings.dir, settings.name);
    });
    require_same_folder(team, environment.disk, settings.dir);
    auto start = chosen_start_ ? *chosen_start_ : resume();
    require_all_restored();
    settle_origin();
    team.on_main("on_train_begin", {}, [&] {
      saver.keeper().fetch_best(interrupt.while_reading());
      auto& run = saver.keeper().folder();
      run.update_pointer(settings.pointer);
      for (const auto& entry : run.history()) metric_watch_.note(entry.manifest.metrics);
    });
    saver.update_mirror();
    saver.wait();
    if (start.path.empty() && std::ranges::count(settings.at_steps, 0) > 0) {
      start_save(0, {}, Occasion::call);
    }
    report_warnings(Stage::start);
    training_ = has_begun_ = has_written_ = true;
    stopped_ = callback_stopped_ = loop_fences_ = false;
    new_steps_ = 0;
    out_of_time_ = false;
    if (!team.is_alone()) {
      ballot_.emplace(team, [this] { return sense(); }, interrupt.check, settings.timeout_seconds);
    }
    return start;
  } catch (...) {
    close("has failed to start");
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

/// Not before the first step has ended, which creates most optimizer state. What cannot be stored
/// fails here, and not at a save that may be days away.
void Checkpointer::Run::prepare_first_save() {
  const bool saves_in_mid_run = settings.every_steps || settings.every_epochs ||
                                settings.every_seconds || settings.keep_best ||
                                !settings.at_steps.empty();
  auto captured = items.capture(scope(), team.seat());
  if (deadline_) {
    std::uint64_t bytes = 0;
    for (const auto& item : captured) bytes += total_bytes(item.state.tensors);
    guessed_save_seconds_ = deadline_->guess_save_seconds(bytes);
  }
  if (saves_in_mid_run && settings.mode != Mode::sync) saver.warm_up(std::move(captured));
}

Control Checkpointer::Run::step_end(Step step) {
  require_training("on_step_end");
  require_all_restored();
  settle_origin();
  weights_reach(step);
  schedule_.step_ended(step);
  const bool is_new = schedule_.phase() == Phase::between_updates;
  if (is_new && schedule_.has_trained() && new_steps_ < 2) {
    report_warnings(++new_steps_ == 1 ? Stage::first_step : Stage::second_step);
    if (new_steps_ == 1) prepare_first_save();
  }
  if (!metrics_.empty()) {
    metrics_.erase(metrics_.begin(), metrics_.lower_bound(step));
    // Metrics that came before their step's end.
    const auto early = metrics_.find(step);
    if (early != metrics_.end() && is_new) take_metrics(step, early->second);
  }
  return act(ballot_ && is_new ? ballot_->step_ended() : Wishes{});
}

Control Checkpointer::Run::evaluation(Step step, const Metrics& metrics) {
  static_cast<void>(dump_json(encode_metrics(metrics)));  // Refuses names that cannot be stored.
  metric_watch_.note(metrics);
  weights_reach(step);
  const bool is_recorded = !has_written_ && record_for_saved_step(step, metrics);
  if (!is_recorded && step <= schedule_.step() && (unsettled_ || schedule_.is_disowned())) {
    reporter.post({.kind = Event::Kind::skipped,
                   .step = step,
                   .message = "metrics are not recorded for weights that were loaded in mid-run"});
  } else {
    if (step >= schedule_.step()) {
      auto& known = metrics_[step];
      for (const auto& [name, value] : metrics) known[name] = value;
    }
    if (!is_recorded && (step <= schedule_.step() || saver.holds(step)))
      take_metrics(step, metrics);
  }
  return training_ ? act({}) : Control{};
}

bool Checkpointer::Run::record_for_saved_step(Step step, const Metrics& metrics) {
  const bool has_foreign_weights =
      unsettled_ && unsettled_->entry.path.parent_path() != settings.dir;
  if (has_foreign_weights || schedule_.is_disowned() ||
      keyword_of(settings.resume) == Keyword::never) {
    return false;
  }
  const auto history = read_catalog(environment.disk, settings.dir).history;
  if (std::ranges::count(history, step, &Entry::step) > 0) {
    if (team.is_main()) saver.keeper().add_metrics_as_guest(step, metrics);
    return true;
  }
  if (step > schedule_.step() && !history.empty() && step < history.back().step()) {
    reporter.post({.kind = Event::Kind::skipped,
                   .step = step,
                   .message = "its metrics are not recorded, as the run has no checkpoint of it"});
  }
  return false;
}

/// The best weights are kept whether their metric comes before their save, after it, or without it.
void Checkpointer::Run::take_metrics(Step step, const Metrics& metrics) {
  const bool is_live = training_ && step == schedule_.step() && schedule_.has_trained() &&
                       schedule_.phase() == Phase::between_updates;
  const auto earns_a_save = [&] {
    if (is_live && !saver.holds(step)) return saver.would_rank(metrics);
    saver.add_metrics(step, metrics);
    return false;
  };
  // The main rank's metrics count, and only `keep_best` makes them the others' business.
  if (!settings.keep_best) {
    if (team.is_main()) earns_a_save();
  } else if (team.lead("on_evaluation", {{"step", step}}, earns_a_save).as_bool()) {
    schedule_.request();
  } else {
    saver.update_mirror();  // Without its metric, the best checkpoint would be pruned from there.
  }
}

Control Checkpointer::Run::epoch_end() {
  require_training("on_epoch_end");
  schedule_.epoch_ended();
  return act({});
}

Control Checkpointer::Run::poll() {
  require_training("poll");
  if (team.is_alone()) return act({});
  // The ranks need not poll alike, so nothing else that takes all of them may happen here.
  saver.end_overlap_if_copied();
  if (schedule_.phase() != Phase::between_updates) return {};
  if (deadline_) watch_the_deadline();
  return ballot_ && ballot_->polled(schedule_.epoch()) ? act({.stop = true}) : Control{stopped_};
}

bool Checkpointer::Run::wants_to_stop() const {
  return out_of_time_ || (signals_ && signals_->received());
}

/// Safe on the ballot's thread.
Wishes Checkpointer::Run::sense() {
  return {.save = save_requested && save_requested.exchange(false), .stop = wants_to_stop()};
}

Control Checkpointer::Run::release_saves(bool failed, bool stopped) {
  is_holding_saves_ = false;
  const auto agreed = std::exchange(held_back_, std::nullopt);
  if (!training_) return {};
  if (failed) schedule_.callback_failed();
  callback_stopped_ |= stopped;
  return agreed ? act(*agreed) : Control{stopped_};
}

Control Checkpointer::Run::act(Wishes agreed) {
  if (is_holding_saves_) {
    const auto before = held_back_.value_or(Wishes{});
    held_back_ = {.save = before.save || agreed.save, .stop = before.stop || agreed.stop};
    return {};
  }
  saver.end_overlap_if_copied();
  if (settings.every_seconds && team.is_main() && schedule_.is_time(environment.now())) {
    save_requested = true;
  }
  if (team.is_alone()) agreed = sense();
  if (agreed.save) schedule_.request();
  if (schedule_.take_due() && !is_held(schedule_.step())) {
    if (!start_save(schedule_.step(), {}, Occasion::trigger)) {
      schedule_.postpone();
    } else if (settings.keep_best && metric_watch_.count_save()) {
      warn_of_missing_metric();
    }
  }
  if (schedule_.phase() != Phase::between_updates) return {};
  if (deadline_) watch_the_deadline();
  if (team.is_alone()) agreed.stop = wants_to_stop();  // The save may have taken a while.
  if (!stopped_ && !agreed.stop) return {};
  stopped_ = secure_step(Occasion::call);
  saver.wait_for_mirror();
  return {.stop = stopped_};
}

bool Checkpointer::Run::is_held(Step step) {
  if (!saver.may_hold(step)) return false;
  return team.lead("a save", {{"step", step}}, [&] { return saver.holds(step); }).as_bool();
}

void Checkpointer::Run::watch_the_deadline() {
  const auto or_guess = [&](double timed) { return timed > 0 ? timed : guessed_save_seconds_; };
  auto save_seconds = or_guess(saver.slowest_seconds());
  if (!settings.mirror.empty()) save_seconds += or_guess(saver.slowest_upload_seconds());
  const int stretches = team.is_alone() ? 1 : 3;  // The ranks agree on a step that lies ahead.
  if (deadline_ && deadline_->is_near(environment.now(), save_seconds, stretches)) {
    out_of_time_ = true;
  }
}

void Checkpointer::Run::warn_of_missing_metric() {
  auto warning = metric_watch_.take_warning();
  if (!warning.empty() && team.is_main()) reporter.post({.message = std::move(warning)});
}

void Checkpointer::Run::train_end() {
  const auto meet = [&] {
    const auto report = [&] {
      return Team::Report{{{"step", schedule_.step()}}, callback_stopped_};
    };
    const auto any = [](const auto& each) {
      return Team::to_all(std::ranges::count(each, Json(true)) > 0);
    };
    callback_stopped_ = team.meet("on_train_end", report, any).as_bool();
  };
  try {
    saver.end_overlap();
    meet();  // Until all are here, one of them may need this rank's vote.
    ballot_.reset();
    finish();
    saver.update_mirror();
    saver.wait_for_mirror();
    meet();
  } catch (...) {
    // If a save is still in flight, the caller has interrupted the wait for it.
    if (saver.is_idle() || !team.is_alone()) close("has failed in on_train_end");
    throw;
  }
  close("");
  saver.throw_unresolved();
}

void Checkpointer::Run::finish() {
  if (schedule_.has_trained() && !stopped_) {
    warn_of_missing_metric();
    report_warnings(Stage::end);
  }
  if ((settings.save_final || callback_stopped_) && !secure_step(Occasion::call)) return;
  const bool finished = !(stopped_ || callback_stopped_) ||
                        (settings.total_steps && schedule_.step() >= settings.total_steps);
  if (settings.export_as == ExportType::none || !training_) return;
  if (!finished) {
    if (!callback_stopped_) return;
    reporter.post(
        {.kind = Event::Kind::skipped,
         .step = schedule_.step(),
         .message =
             "no export, as a callback has stopped the run; call export_weights to make one"});
  } else if (schedule_.is_disowned()) {
    reporter.post({.kind = Event::Kind::skipped,
                   .step = schedule_.step(),
                   .message = "no export, as the live weights are not this step's"});
  } else if (schedule_.step() > 0) {
    export_weights({});
  }
}

void Checkpointer::Run::failure() {
  schedule_.disown_step();
  close("has failed");
}

void Checkpointer::Run::release(std::string_view reason) {
  ballot_.reset();
  saver.release();
  team.leave(reason);
}

void Checkpointer::Run::close(std::string_view reason) {
  release(reason);
  if (signals_ && signals_->received() && !stopped_) {
    reporter.post({.message = "a signal to stop was caught, but no later hook could answer it"});
  }
  signals_.reset();
  training_ = false;
  chosen_start_.reset();
}

}  // namespace stepkeep
