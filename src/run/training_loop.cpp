#include "run/training_loop.hpp"

#include "base/clock.hpp"
#include "format/keywords.hpp"
#include "policy/keep_live.hpp"
#include "restore/download.hpp"
#include "tensor/health.hpp"

namespace stepkeep {
namespace {

/// Whether the settings ask for background saves during training.
bool takes_snapshots(const Settings& settings) {
  return settings.mode != Mode::sync &&
         (has_trigger(settings) || settings.keep_best || !settings.local_dir.empty());
}

/// Calls `action` after `delay`, unless the result is destroyed first.
std::jthread after(std::chrono::seconds delay, std::function<void()> action) {
  return std::jthread([delay, action = std::move(action)](const std::stop_token& stop) {
    if (sleep_for(delay, stop)) action();
  });
}

}  // namespace

TrainingLoop::TrainingLoop(RunContext& run, SaveEngine& engine, StepSaver& saver,
                           Restorer& restorer)
    : run_(run), engine_(engine), saver_(saver), restorer_(restorer) {
  if (settings_.stop_after_seconds)
    deadline_.emplace(run.environment.now(), *settings_.stop_after_seconds);
}

void TrainingLoop::report_warnings(Stage stage) {
  for (auto& warning : run_.items.warnings(run_.scope(), stage))
    run_.reporter.post({.message = std::move(warning)});
}

Start TrainingLoop::train_begin() {
  state_.require_not_training("on_train_begin was called twice");
  run_.items.require_some(run_.scope());
  // A rehearsal starts afresh, without the checkpoint that `skip` may be about.
  if (run_.rehearsal.is_on()) run_.items.give_up_untracked(run_.scope());
  require_known_keys(run_.items.options(), run_.settings.keep_live);
  run_.rehearsal.began(run_.ranks.is_main());
  seen_ = {};
  out_of_time_ = has_reported_signal_ = false;
  try {
    signals_.emplace(settings_.signals);  // First, so that a signal during a long restore counts.
    auto start = restorer_.resume();
    state_.require_all_restored(run_.items);
    require_nothing_dropped(state_.position().dropped);
    saver_.settle_origin();
    if (settings_.keep_best)
      download_best(engine_.repository(), run_.ranks, run_.reporter, run_.interrupt);
    run_.ranks.broadcast({"on_train_begin"}, [&] {
      auto& repository = engine_.repository();
      repository.update_pointer(settings_.pointer);
      for (const auto& entry : repository.home().history())
        metric_watch_.note(entry.manifest.metrics);
    });
    if (!settings_.local_dir.empty()) engine_.begin_local_saves(restorer_.resumed_local_save());
    if (settings_.max_overhead && run_.ranks.is_main()) overhead_.emplace(*settings_.max_overhead);
    engine_.update_mirror();
    engine_.wait();
    if (start.path.empty() && std::ranges::count(settings_.at_steps, 0) > 0)
      saver_.save(0, {}, Occasion::plain);
    else if (takes_snapshots(settings_))  // For as much of the state as there is so far.
      engine_.warm_up(run_.items.capture(run_.scope(), run_.ranks.rank_info()));
    report_warnings(Stage::start);
    state_.training_began();
    if (run_.rehearsal.is_on() && run_.ranks.broadcast({"a rehearsal"}, [&] {
          return run_.rehearsal.expects_epochs(settings_);
        }))
      run_.rehearsal.look_for_an_epoch_end();
    if (settings_.signals.empty()) run_.signal_delay.begin();
    if (!run_.ranks.is_alone()) {
      agreement_.emplace(
          run_.ranks, [this] { return take_requests(); }, run_.interrupt.check,
          settings_.timeout_seconds);
    }
    if (const auto& baseline = state_.position().metrics;
        start.path.empty() && baseline.contains(0)) {
      take_metrics(0, baseline.at(0));
      save_if_due();
    }
    return start;
  } catch (...) {
    close("has failed to start");
    throw;
  }
}

void TrainingLoop::before_optimizer_step() {
  state_.require_training("on_before_optimizer_step");
  engine_.end_overlap();
  seen_.optimizer_hook = true;
  state_.update_began();
}

/// Hears that the live weights are those of `step`, perhaps before that step's end.
void TrainingLoop::weights_reach(Step step) {
  if (!state_.is(Lifecycle::training) || step <= state_.step()) return;
  engine_.spoil_overlap();
  state_.update_began();
}

/// Not before the first step has ended, which creates most optimizer state. What cannot be stored
/// fails here, and not at a save that may be days away.
void TrainingLoop::prepare_first_save() {
  auto captured = run_.items.capture(run_.scope(), run_.ranks.rank_info());
  std::uint64_t bytes = 0;
  for (const auto& item : captured) bytes += total_bytes(item.state.tensors);
  if (deadline_) guessed_save_seconds_ = deadline_->guess_save_seconds(bytes);
  seen_.saves_every_step = run_.rehearsal.is_on() && !run_.ranks.any({"a rehearsal"}, [&] {
    return !run_.rehearsal.can_save_every_step(bytes * run_.ranks.rank_info().size);
  });
  if (takes_snapshots(settings_)) engine_.warm_up(std::move(captured));
}

Control TrainingLoop::step_end(Step step) {
  state_.require_training("on_step_end");
  state_.require_all_restored(run_.items);
  saver_.settle_origin();
  weights_reach(step);
  if (seen_.told_to_stop && step > seen_.told_to_stop) {
    fail(ErrorCode::invalid_use, "on_step_end answered \"stop\" at step ", *seen_.told_to_stop,
         ", but the loop has trained on. That step is saved, and a restart resumes from it. Leave ",
         "the loop when `stop` is true");
  }
  seen_.is_in_step_end = true;
  state_.step_ended(step);
  if (!state_.is(Phase::between_updates)) return act({});
  run_.signal_delay.step_ended();
  if (overhead_) overhead_->step_ended(run_.environment.now(), !engine_.is_idle());
  if (seen_.new_steps < 2) {
    report_warnings(++seen_.new_steps == 1 ? Stage::first_step : Stage::second_step);
    if (seen_.new_steps == 1) prepare_first_save();
  }
  if (seen_.saves_every_step) state_.automatic_schedule.request();
  // Metrics that came before their step's end.
  if (const auto& early = state_.position().metrics; early.contains(step))
    take_metrics(step, early.at(step));
  return act(agreement_ ? agreement_->step_ended() : Requests{});
}

Path TrainingLoop::save(Step step, const SaveOptions& options) {
  run_.rehearsal.began(run_.ranks.is_main());
  weights_reach(step);
  const auto path = saver_.save(step, options, Occasion::plain);
  if (!path)
    fail(ErrorCode::invalid_use, "cannot save step ", step, ": a callback has failed in it");
  state_.saved(step, run_.environment.now());
  if (options.tag.empty() && options.folder.empty()) seen_.automatic_step.reset();
  if (run_.rehearsal.wants_to_stop(step)) {
    engine_.wait();
    if (engine_.has_saved(step)) end_rehearsal();
  }
  return *path;
}

Control TrainingLoop::evaluation(Step step, const Metrics& metrics) {
  std::ignore = dump_json(encode_metrics(metrics));  // Refuses names that cannot be stored.
  metric_watch_.note(metrics);
  weights_reach(step);
  const bool is_recorded = !state_.has_written() && record_for_saved_step(step, metrics);
  const bool is_past = step <= state_.step();
  if (!is_recorded && is_past && (state_.position().unsettled || state_.is(LiveWeights::invalid))) {
    run_.report_skipped(step, "metrics are not recorded for weights that were loaded in mid-run");
  } else {
    state_.evaluated(step, metrics);
    const bool awaits_start = step == 0 && state_.is(Lifecycle::created);
    if (!is_recorded && !awaits_start && (is_past || engine_.has_saved(step)))
      take_metrics(step, metrics);
  }
  return state_.is(Lifecycle::training) ? act({}) : Control{};
}

bool TrainingLoop::record_for_saved_step(Step step, const Metrics& metrics) {
  const auto history = engine_.view_home().catalog().history;
  const auto& origin = state_.position().unsettled;
  if (history.empty() || (origin && !contains(history, origin->entry)) ||
      state_.is(LiveWeights::invalid))
    return false;
  const bool is_saved = std::ranges::count(history, step, &Entry::step) > 0;
  if (is_saved && (origin || keyword_of(settings_.resume) != Keyword::never)) {
    if (!run_.ranks.is_main()) return true;
    const auto brief = engine_.repository().lock_briefly();
    engine_.repository().home().add_metrics(history.back().manifest.run_id, step, metrics);
    return true;
  }
  if (step > state_.step() && (is_saved || !origin || step < history.back().step())) {
    run_.report_skipped(step, cat("its metrics are not recorded unless this process saves it, as ",
                                  is_saved ? "resume=never" : "the run has no checkpoint of it"));
  }
  return false;
}

/// The best weights are kept whether their metric comes before their save, after it, or without it.
void TrainingLoop::take_metrics(Step step, const Metrics& metrics) {
  const bool is_live = state_.is(Lifecycle::training) && step == state_.step() &&
                       !state_.is(LiveWeights::invalid) && state_.is(Phase::between_updates);
  const auto is_saved_start = [&] {
    return state_.is(LiveWeights::as_started) && engine_.history().has_step(step);
  };
  const auto earns_a_save = [&] {
    if (is_live && !has_lasting_save(step) && !is_saved_start()) {
      if (engine_.would_rank(metrics)) return true;
      if (!engine_.has_saved(step)) return false;
    }
    engine_.add_metrics(step, metrics);
    return false;
  };
  // The main rank's metrics count, and only `keep_best` makes them the others' business.
  if (!settings_.keep_best) {
    if (run_.ranks.is_main()) earns_a_save();
  } else if (run_.ranks.broadcast({"on_evaluation", {{"step", step}}}, earns_a_save)) {
    state_.start_is_worth_saving();
    state_.schedule.request();
  } else {
    engine_.update_mirror();  // Without its metric, the best checkpoint would be pruned from there.
  }
}

Control TrainingLoop::epoch_end() {
  state_.require_training("on_epoch_end");
  state_.epoch_ended();
  seen_.ends_first_epoch = run_.rehearsal.is_on() && state_.position().epoch == 1;
  return act({});
}

Control TrainingLoop::poll() {
  state_.require_training("poll");
  if (run_.ranks.is_alone()) return act({});
  // The ranks need not poll alike, so nothing else that takes all of them may happen here.
  engine_.end_overlap_if_copied();
  if (!state_.is(Phase::between_updates)) return {};
  watch_the_deadline();
  return agreement_ && agreement_->polled(state_.position().epoch) ? act({.stop = true})
                                                                   : Control{seen_.stop};
}

Requests TrainingLoop::take_requests() {
  const auto take = [](std::atomic<bool>& request) { return request && request.exchange(false); };
  return {
      .save = take(run_.save_requested),
      .stop = wants_to_stop(),
      .local_save = take(local_save_requested_),
      .automatic_save = take(automatic_save_requested_),
      .save_before_signal = run_.signal_delay.is_pending() && !has_reported_signal_.exchange(true)};
}

Control TrainingLoop::release_saves(bool failed, bool stopped) {
  is_holding_saves_ = false;
  const auto agreed = std::exchange(held_back_, std::nullopt);
  if (!state_.is(Lifecycle::training)) return {};
  if (failed) state_.callback_failed();
  seen_.callback_stop |= stopped;
  return agreed ? act(*agreed) : Control{seen_.stop};
}

Control TrainingLoop::act(Requests agreed) {
  if (is_holding_saves_) {
    held_back_ = held_back_.value_or(Requests{}) | agreed;
    return {};
  }
  const bool is_step_end = std::exchange(seen_.is_in_step_end, false);
  engine_.end_overlap_if_copied();
  if (run_.ranks.is_main()) watch_the_clocks();
  if (run_.ranks.is_alone()) agreed = take_requests();
  if (agreed.save) state_.schedule.request();
  if (agreed.local_save) state_.local_schedule.request();
  if (agreed.automatic_save) state_.automatic_schedule.request();
  if (overhead_ && (agreed.save || agreed.local_save)) overhead_->answered();
  if (state_.is(Phase::between_updates) && std::exchange(seen_.ends_first_epoch, false))
    rehearse_first_epoch_end();
  save_if_due();
  if (!state_.is(Phase::between_updates)) return {};
  watch_the_deadline();
  if (run_.ranks.is_alone()) {  // The save may have taken a while.
    agreed.stop = wants_to_stop();
    agreed.save_before_signal = run_.signal_delay.is_pending();
  }
  if (agreed.save_before_signal) save_and_release_signal();
  if (run_.rehearsal.wants_to_stop(state_.step())) {
    if (!saver_.secure_step(Occasion::plain)) return {};
    end_rehearsal();
  }
  if (!seen_.stop && !agreed.stop) return {};
  seen_.stop = saver_.secure_step(Occasion::plain);
  if (seen_.stop && is_step_end) seen_.told_to_stop = state_.step();
  engine_.wait_for_mirror();
  return {.stop = seen_.stop};
}

void TrainingLoop::save_and_release_signal() {
  const auto delaying = run_.signal_delay.hold();
  const OnExit release([&] {
    report_before_signal();
    has_reported_signal_ = false;
    run_.signal_delay.release();
  });
  saver_.secure_step(Occasion::plain);
  engine_.wait_for_mirror();
  run_.ranks.on_all({"a save before a signal"}, [] {});
}

/// A delayed signal may end the process before the call that releases it returns.
void TrainingLoop::report_before_signal() {
  if (run_.signal_delay.is_pending()) best_effort([&] { run_.reporter.deliver(); });
}

void TrainingLoop::rehearse_first_epoch_end() {
  auto& saves = state_.automatic_schedule;
  saves.add_steps(run_.rehearsal.first_epoch_ended(state_.step(), run_.ranks.is_main()));
  if (state_.is(LiveWeights::trained)) saves.request();
}

void TrainingLoop::end_rehearsal() {
  run_.ranks.on_all({"the end of a rehearsal"}, [] {});
  run_.rehearsal.halt(state_.step(), run_.ranks.is_main());
}

void TrainingLoop::watch_the_clocks() {
  auto& timed = state_.timed_schedule();
  if (!timed.has_timer() && !state_.local_schedule.has_timer() && !overhead_) return;
  const auto now = run_.environment.now();
  if (state_.schedule.is_time(now)) request_save();
  if (state_.automatic_schedule.is_time(now)) automatic_save_requested_ = true;
  if (state_.local_schedule.is_time(now)) local_save_requested_ = true;
  if (overhead_ && overhead_->is_time(now))
    (settings_.local_dir.empty() ? run_.save_requested : local_save_requested_) = true;
}

void TrainingLoop::save_if_due() {
  const bool is_asked_for = state_.take_due(state_.schedule);
  const bool is_due = state_.take_due(state_.automatic_schedule) || is_asked_for;
  const bool is_due_locally = state_.take_due(state_.local_schedule);
  if (!is_due && (!is_due_locally || engine_.may_have_saved(state_.step()))) return;
  const auto began = run_.environment.now();
  const bool overlaps = settings_.mode == Mode::overlap && seen_.optimizer_hook;
  const auto occasion = overlaps ? Occasion::overlapping : Occasion::periodic;
  is_due ? save_to_home(occasion, !is_asked_for) : saver_.save_locally(occasion);
  if (overhead_) overhead_->stalled(began, run_.environment.now());
}

void TrainingLoop::save_to_home(Occasion occasion, bool is_automatic) {
  const auto step = state_.step();
  const auto is_saved = [&] {
    return is_automatic ? engine_.has_saved(step) : has_lasting_save(step);
  };
  if (engine_.may_have_saved(step) && run_.ranks.broadcast({"a save", {{"step", step}}}, is_saved))
    return;
  seen_.automatic_step = is_automatic ? std::optional(step) : std::nullopt;
  if (!saver_.save(step, {}, occasion, is_automatic)) {
    (is_automatic ? state_.automatic_schedule : state_.schedule).postpone();
  } else if (settings_.keep_best && metric_watch_.count_save()) {
    warn_of_missing_metric();
  }
}

void TrainingLoop::watch_the_deadline() {
  const int stretches =
      run_.ranks.is_alone() ? 1 : 3;  // The ranks agree on a step that lies ahead.
  if (deadline_ && deadline_->is_near(run_.environment.now(),
                                      engine_.slowest_seconds(guessed_save_seconds_), stretches)) {
    out_of_time_ = true;
  }
}

void TrainingLoop::warn_of_missing_metric() {
  auto warning = metric_watch_.take_warning();
  if (!warning.empty() && run_.ranks.is_main()) run_.reporter.post({.message = std::move(warning)});
}

void TrainingLoop::meet_at_the_end(std::stop_token stop) {
  engine_.end_overlap();
  const Round round{"on_train_end", {{"step", state_.step()}}, Channel::caller, std::move(stop)};
  seen_.callback_stop = run_.ranks.any(round, [&] { return seen_.callback_stop; });
}

void TrainingLoop::exit() {
  constexpr std::chrono::seconds patience{10};
  std::stop_source out_of_patience;
  seen_.callback_stop |= settings_.total_steps && state_.step() < settings_.total_steps;
  try {
    const auto timer = after(patience, [&] { out_of_patience.request_stop(); });
    meet_at_the_end(out_of_patience.get_token());
  } catch (...) {
    if (out_of_patience.stop_requested())
      run_.report_skipped(state_.step(), "this rank is exiting, and the others are not");
    failure();
    if (out_of_patience.stop_requested()) return;
    throw;
  }
  end_together();
}

void TrainingLoop::train_end() {
  try {
    meet_at_the_end();
  } catch (...) {
    close_after_failed_end();
    throw;
  }
  end_together();
}

void TrainingLoop::close_after_failed_end() {
  // If a save is still under way, the caller has interrupted the wait for it.
  if (engine_.is_idle() || !run_.ranks.is_alone()) close("has failed in on_train_end");
}

void TrainingLoop::end_together() {
  try {
    agreement_.reset();
    const auto delaying = run_.signal_delay.hold();
    finish();
    if (run_.rehearsal.has_begun() && engine_.is_resolved()) end_rehearsal();
    engine_.update_mirror();
    engine_.wait_for_mirror();
    run_.ranks.on_all({"on_train_end", {{"step", state_.step()}}}, [] {});
  } catch (...) {
    close_after_failed_end();
    throw;
  }
  close("");
  engine_.throw_unresolved();
}

void TrainingLoop::finish() {
  const auto step = state_.step();
  if (state_.is(LiveWeights::trained) && !seen_.stop) {
    warn_of_missing_metric();
    report_warnings(Stage::end);
  }
  if (settings_.save_final || seen_.callback_stop) {
    // Retention would take an automatic save, once the run is extended.
    if (seen_.automatic_step == step && state_.is(LiveWeights::trained) &&
        state_.is(Phase::between_updates) && !run_.rehearsal.is_on())
      save_to_home(Occasion::plain, false);
    if (!saver_.secure_step(Occasion::plain)) return;
  }
  engine_.wait();
  if (engine_.has_diverged()) return;
  if (settings_.on_nan == OnNan::stop && saver_.has_unsaved_step()) require_healthy_weights();
  // A stop has saved its step too.
  if (state_.is(Lifecycle::training)) engine_.clear_local_saves();
  const bool is_at_total = settings_.total_steps && step >= settings_.total_steps;
  if (!state_.is(Lifecycle::training) || (seen_.stop && !seen_.callback_stop && !is_at_total))
    return;
  if (run_.ranks.is_main()) {
    auto& folder = engine_.repository().home();
    folder.mark_final(last_id(folder.history()));
  }
  if (settings_.export_as == ExportType::none) return;
  if (seen_.callback_stop && !is_at_total) {
    run_.report_skipped(
        step,
        "no export, as a callback or an exit has stopped the run; call export_weights to make one");
  } else if (state_.is(LiveWeights::invalid)) {
    run_.report_skipped(step, "no export, as the live weights are not this step's");
  } else if (step > 0) {
    saver_.export_weights({});
  }
}

void TrainingLoop::require_healthy_weights() {
  run_.ranks.on_all({"on_train_end"}, [&] {
    for (const auto& item : run_.items.capture(run_.scope(), run_.ranks.rank_info())) {
      const auto found = find_divergence(item, run_.threads());
      if (found.empty()) continue;
      fail(ErrorCode::unhealthy, "training has diverged by step ", state_.step(), ": there is ",
           found, " of ", item_label(item.name));
    }
  });
}

void TrainingLoop::failure() {
  state_.weights_invalidated();
  agreement_.reset();
  engine_.end_local_saves();
  best_effort([&] { engine_.wait_for_mirror(); });  // Unlike `release`, it can be interrupted.
  engine_.release(false);
  close("has failed");
}

void TrainingLoop::release(std::string_view reason) {
  agreement_.reset();
  engine_.release();
  run_.ranks.leave(reason);
}

void TrainingLoop::close(std::string_view reason) {
  release(reason);
  if (signals_ && signals_->received() && !seen_.stop) {
    run_.reporter.post(
        {.message = "a signal to stop was caught, but no later hook could answer it. To stop in "
                    "time, call on_step_end after each step, and poll in long pauses"});
  }
  signals_.reset();
  state_.training_ended();
  report_before_signal();
  run_.signal_delay.end();
}

}  // namespace stepkeep
