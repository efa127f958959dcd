#include "run/training_loop.hpp"

#include "policy/keep_live.hpp"
#include "restore/download.hpp"
#include "settings/validate.hpp"

namespace stepkeep {
namespace {

/// Whether the settings ask for background saves during training.
bool takes_snapshots(const Settings& settings) {
  return settings.mode != Mode::sync &&
         (has_trigger(settings) || settings.keep_best || settings.export_every_steps ||
          !settings.local_dir.empty());
}

}  // namespace

void TrainingLoop::report_warnings(Stage stage) {
  for (auto& warning : items_.warnings(scope_of(settings_), stage))
    reporter_.post({.message = std::move(warning)});
}

Start TrainingLoop::train_begin() {
  state_.require_not_training("on_train_begin was called twice");
  items_.require_some(scope_of(settings_));
  // A rehearsal starts afresh, without the checkpoint that `skip` may be about.
  if (rehearsal_.is_on()) items_.give_up_untracked(scope_of(settings_));
  require_known_keys(items_.options(), settings_.keep_live);
  rehearsal_.began(ranks_.is_main());
  seen_ = {};
  saver_.set_automatic_step(std::nullopt);
  try {
    requests_.open(settings_.signals);  // First, so that a signal during a long restore counts.
    auto start = loader_.resume();
    prepare_run(start.path.empty());
    timers_.training_began();
    report_warnings(Stage::start);
    checks_.training_began();
    state_.training_began();
    if (rehearsal_.is_on() &&
        ranks_.broadcast({"a rehearsal"}, [&] { return rehearsal_.expects_epochs(settings_); }))
      rehearsal_.look_for_an_epoch_end();
    if (settings_.signals.empty()) signal_delay_.begin();
    if (!ranks_.is_alone()) {
      agreement_.emplace(
          ranks_, [this] { return requests_.take(); }, interrupt_.check, settings_.timeout_seconds);
    }
    // A baseline, or the metrics of a local save.
    if ((start.path.empty() || state_.is(LiveWeights::trained)) &&
        state_.position().metrics.contains(state_.step())) {
      evaluations_.take_early_metrics();
      save_if_due();
    }
    return start;
  } catch (...) {
    close("has failed to start");
    throw;
  }
}

void TrainingLoop::prepare_run(bool is_fresh) {
  if (settings_.keep_best) download_best(repository_, ranks_, reporter_, interrupt_);
  ranks_.broadcast({"on_train_begin"}, [&] {
    repository_.update_pointer(settings_.pointer);
    evaluations_.note_saved_metrics();
  });
  auto live = capture();
  saver_.training_began(state_.step(), live, repository_.home());
  saves_.uploads.request();
  saves_.queue.wait();
  if (is_fresh && std::ranges::count(settings_.at_steps, 0) > 0) {
    live.clear();
    saver_.save(0, {}, Occasion::plain);
  } else if (takes_snapshots(settings_)) {
    saves_.queue.warm_up(std::move(live));  // For as much of the state as there is so far.
  }
}

void TrainingLoop::before_optimizer_step() {
  state_.require_training("on_before_optimizer_step");
  saves_.overlap.end();
  seen_.last_hook_after = state_.step();
  state_.update_began();
}

void TrainingLoop::note_optimizer_advanced(Step step) {
  if (!state_.is(Lifecycle::training) || step <= state_.step()) return;
  if (seen_.last_hook_after != state_.step() && !seen_.step_without_hook)
    seen_.step_without_hook = step;
  saves_.overlap.call_off();
  note_unseen_update();
  state_.update_began();
}

void TrainingLoop::note_unseen_update() {
  if (!saves_.overlap.take_called_off()) return;
  if (!seen_.step_without_hook) seen_.step_without_hook = state_.step() + 1;
  state_.update_began();
  // One rank alone can replace the save at that step's end. Several agree on a later step.
  if (ranks_.is_alone()) saves_.queue.wait();
}

void TrainingLoop::note_new_step(Step step) {
  if (step == state_.step()) return;
  seen_.counts_each_step = step == state_.step() + 1;
  seen_.saved_by = nullptr;
  seen_.must_save_epoch_end = false;
}

/// Not before the first step has ended, which creates most optimizer state. What cannot be stored
/// fails here, and not at a save that may be days away.
void TrainingLoop::prepare_first_save() {
  auto captured = capture();
  std::uint64_t bytes = 0;
  for (const auto& item : captured) bytes += total_bytes(item.state.tensors);
  timers_.note_state_bytes(bytes);
  seen_.saves_every_step = rehearsal_.is_on() && !ranks_.any({"a rehearsal"}, [&] {
    return !rehearsal_.can_save_every_step(bytes * ranks_.rank_info().size);
  });
  if (!takes_snapshots(settings_)) return;
  saves_.queue.wait();
  saves_.queue.warm_up(std::move(captured));
}

Control TrainingLoop::step_end(Step step) {
  state_.require_training("on_step_end");
  state_.require_all_restored(items_);
  saver_.continue_history_from_restore();
  note_optimizer_advanced(step);
  if (seen_.told_to_stop && step > seen_.told_to_stop) {
    fail(ErrorCode::invalid_use, "on_step_end answered \"stop\" at step ", *seen_.told_to_stop,
         ", but the loop has trained on. That step is saved, and a restart resumes from it. Leave ",
         "the loop when `stop` is true");
  }
  seen_.is_in_step_end = true;
  note_new_step(step);
  state_.step_ended(step);
  if (!state_.is(Phase::between_updates)) return save_or_stop_if_due({});
  signal_delay_.step_ended();
  timers_.step_ended();
  if (seen_.new_steps < 2) {
    const auto stage = ++seen_.new_steps == 1 ? Stage::first_step : Stage::second_step;
    report_warnings(stage);
    checks_.require_tracked_order(stage);
    if (seen_.new_steps == 1) prepare_first_save();
  }
  if (seen_.saves_every_step) state_.automatic_schedule.request();
  evaluations_.take_early_metrics();
  return save_or_stop_if_due(agreement_ ? agreement_->step_ended() : Requests{});
}

Path TrainingLoop::save(Step step, const SaveOptions& options) {
  rehearsal_.began(ranks_.is_main());
  note_optimizer_advanced(step);
  note_new_step(step);
  const auto path = saver_.save(step, options, Occasion::chosen);
  if (!path)
    fail(ErrorCode::invalid_use, "cannot save step ", step, ": a callback has failed in it");
  state_.saved(step, environment_.now());
  if (options.tag.empty() && options.folder.empty()) {
    saver_.set_automatic_step(std::nullopt);
    const bool is_like_a_triggers =
        !options.epoch && options.metrics.empty() && !options.skip && !options.trainable_only;
    seen_.saved_by = is_like_a_triggers ? &state_.schedule : nullptr;
  }
  if (rehearsal_.wants_to_stop(step)) {
    saves_.queue.wait();
    if (saves_.record.has_saved(step)) end_rehearsal();
  }
  return *path;
}

Control TrainingLoop::evaluation(Step step, const Metrics& metrics) {
  std::ignore = dump_json(encode_metrics(metrics));  // Refuses names that cannot be stored.
  note_optimizer_advanced(step);
  if (settings_.keep_best) saves_.overlap.end();  // No later step could stand in for the best.
  note_unseen_update();
  evaluations_.add(step, metrics);
  return state_.is(Lifecycle::training) ? save_or_stop_if_due({}) : Control{};
}

Control TrainingLoop::epoch_end() {
  state_.require_training("on_epoch_end");
  if (resume_would_repeat_epoch()) saves_.overlap.end();
  note_unseen_update();
  state_.epoch_ended();
  ask_to_save_epoch_end();
  seen_.ends_first_epoch = rehearsal_.is_on() && state_.position().epoch == 1;
  return save_or_stop_if_due({});
}

bool TrainingLoop::resume_would_repeat_epoch() const {
  return seen_.saved_by != nullptr && !items_.holds_data_place(scope_of(settings_));
}

void TrainingLoop::ask_to_save_epoch_end() {
  // A loop that was told to stop may have left the epoch early.
  seen_.must_save_epoch_end = !seen_.stop && !seen_.callback_stop &&
                              state_.is(Phase::between_updates) &&
                              state_.is(LiveWeights::trained) && resume_would_repeat_epoch();
  // One that reports only some steps may have trained on, so that waits for the final save.
  if (seen_.must_save_epoch_end && seen_.counts_each_step) seen_.saved_by->request();
}

Control TrainingLoop::poll() {
  state_.require_training("poll");
  if (ranks_.is_alone()) return save_or_stop_if_due({});
  // The ranks need not poll alike, so nothing else that takes all of them may happen here.
  saves_.overlap.end_if_copied();
  note_unseen_update();
  if (!state_.is(Phase::between_updates)) return {};
  timers_.ask_to_stop_if_late();
  return agreement_ && agreement_->polled(state_.position().epoch)
             ? save_or_stop_if_due({.stop = true})
             : Control{seen_.stop};
}

Control TrainingLoop::release_saves(bool failed, bool stopped) {
  is_holding_saves_ = false;
  const auto agreed = std::exchange(held_back_, std::nullopt);
  if (!state_.is(Lifecycle::training)) return {};
  if (failed) state_.callback_failed();
  seen_.callback_stop |= stopped;
  return agreed ? save_or_stop_if_due(*agreed) : Control{seen_.stop};
}

Control TrainingLoop::save_or_stop_if_due(Requests agreed) {
  if (is_holding_saves_) {
    held_back_ = held_back_.value_or(Requests{}) | agreed;
    return {};
  }
  const bool is_step_end = std::exchange(seen_.is_in_step_end, false);
  saves_.queue.release_checked_weights();
  saves_.overlap.end_if_copied();
  note_unseen_update();
  if (ranks_.is_main()) timers_.ask_for_due_saves();
  if (ranks_.is_alone()) agreed = requests_.take();
  if (agreed.save) state_.schedule.request();
  if (agreed.local_save) state_.local_schedule.request();
  if (agreed.automatic_save) state_.automatic_schedule.request();
  if (agreed.save || agreed.local_save) timers_.save_granted();
  if (state_.is(Phase::between_updates) && std::exchange(seen_.ends_first_epoch, false))
    rehearse_first_epoch_end();
  save_if_due();
  if (!state_.is(Phase::between_updates)) return {};
  timers_.ask_to_stop_if_late();
  if (ranks_.is_alone()) {  // The save may have taken a while.
    agreed.stop = requests_.wants_to_stop();
    agreed.save_before_signal = signal_delay_.is_pending();
  }
  if (agreed.save_before_signal) save_and_release_signal();
  if (rehearsal_.wants_to_stop(state_.step())) {
    if (!saver_.save_and_wait_if_unsaved(Occasion::plain)) return {};
    end_rehearsal();
  }
  if (!seen_.stop && !agreed.stop) return {};
  seen_.stop = saver_.save_and_wait_if_unsaved(Occasion::plain);
  if (seen_.stop && is_step_end) seen_.told_to_stop = state_.step();
  saves_.uploads.wait();
  return {.stop = seen_.stop};
}

void TrainingLoop::save_and_release_signal() {
  const auto delaying = signal_delay_.hold();
  const OnExit release([&] {
    report_before_signal();
    requests_.signal_released();
    signal_delay_.release();
  });
  saver_.save_and_wait_if_unsaved(Occasion::plain);
  saves_.uploads.wait();
  ranks_.on_all({"a save before a signal"}, [] {});
}

/// A delayed signal may end the process before the call that releases it returns.
void TrainingLoop::report_before_signal() {
  if (signal_delay_.is_pending()) best_effort([&] { reporter_.deliver(); });
}

void TrainingLoop::rehearse_first_epoch_end() {
  auto& saves = state_.automatic_schedule;
  saves.add_steps(rehearsal_.first_epoch_ended(state_.step(), ranks_.is_main()));
  if (state_.is(LiveWeights::trained)) saves.request();
}

void TrainingLoop::end_rehearsal() {
  ranks_.on_all({"the end of a rehearsal"}, [] {});
  rehearsal_.halt(state_.step(), ranks_.is_main());
}

void TrainingLoop::save_if_due() {
  const bool is_asked_for = state_.take_due(state_.schedule);
  const bool is_due = state_.take_due(state_.automatic_schedule) || is_asked_for;
  const bool is_due_locally = state_.take_due(state_.local_schedule);
  if (!is_due && (!is_due_locally || saves_.record.may_have_saved(state_.step()))) return;
  const auto began = environment_.now();
  const auto occasion = may_overlap() ? Occasion::overlapping : Occasion::periodic;
  is_due ? save_to_home(occasion, !is_asked_for) : saver_.save_locally(occasion);
  if (is_asked_for) seen_.saved_by = &state_.schedule;
  if (seen_.saved_by != &state_.schedule)
    seen_.saved_by = is_due ? &state_.automatic_schedule : &state_.local_schedule;
  timers_.stalled(began);
}

bool TrainingLoop::may_overlap() {
  if (settings_.mode != Mode::overlap || !seen_.last_hook_after) return false;
  if (!seen_.step_without_hook) return true;
  if (!std::exchange(seen_.has_warned_of_async, true)) {
    reporter_.warn(
        state_.step(), {},
        cat("saves are async and no longer overlap, because step ", *seen_.step_without_hook,
            " came without on_before_optimizer_step. To overlap, call it in every step, also "
            "before a CUDA graph's replay"));
  }
  return false;
}

void TrainingLoop::save_to_home(Occasion occasion, bool is_automatic) {
  const auto step = state_.step();
  const auto is_saved = [&] {
    return is_automatic ? saves_.record.has_saved(step) : saver_.has_lasting_save(step);
  };
  if (!std::exchange(seen_.must_save_epoch_end, false) && saves_.record.may_have_saved(step) &&
      ranks_.broadcast({"a save", {{"step", step}}}, is_saved))
    return;
  saver_.set_automatic_step(is_automatic ? std::optional(step) : std::nullopt);
  if (!saver_.save(step, {}, occasion, is_automatic)) {
    (is_automatic ? state_.automatic_schedule : state_.schedule).postpone();
  } else {
    evaluations_.count_save();
  }
}

}  // namespace stepkeep
