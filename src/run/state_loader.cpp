#include "run/state_loader.hpp"

#include "ranks/same_folder.hpp"
#include "settings/validate.hpp"

namespace stepkeep {

Start StateLoader::restore(const std::string& which, const RestoreOptions& options) {
  save_before_loading();
  const auto request =
      request_for(scope_of(settings_, options.skip, options.trainable_only), options.rename);
  if (request.scope.trainable_only) note_starting_weights();
  Lookup lookup;
  ranks_.broadcast({cat("restore ", quote(which)), terms(request.scope)},
                   [&] { lookup = repository_.view().find(which); });
  auto saved = restorer_.verify(lookup, request);
  auto checked = restorer_.check(std::move(saved), request);
  return go_on_from(std::move(checked), request.scope, Continuation::deferred);
}

Start StateLoader::rollback(const std::string& which) {
  saves_.queue.wait();
  note_starting_weights();
  auto request = request_for(scope_of(settings_));
  request.needs_training_state = true;
  Lookup lookup;
  ranks_.broadcast({cat("rollback ", quote(which)), terms(request.scope)},
                   [&] { lookup = repository_.lock_and_view().find(which); });
  auto saved = restorer_.verify(lookup, request);
  auto checked = restorer_.check(std::move(saved), request);
  auto start = go_on_from(std::move(checked), request.scope, Continuation::rollback);
  saves_.uploads.request();
  return start;
}

Start StateLoader::resume() {
  saves_.queue.wait();
  note_starting_weights();  // Also without `trainable_only`, which any later save may ask for.
  lock_run();
  std::unique_ptr<LocalTier> tier;
  if (!settings_.local_dir.empty()) {
    tier = std::make_unique<LocalTier>(settings_, environment_.disk, ranks_, reporter_);
    const auto& local = repository_.home().contents().journal.local;
    tier->clear_orphans(settings_.dir, local ? local->run_id : "", reporter_);
  }

  auto request = request_for(scope_of(settings_));
  request.needs_training_state = true;
  const auto check = [&](const Origin* origin, const RunView& run) {
    check_start(origin, run, request.scope);
  };
  StartFinder finder(settings_, environment_, repository_, ranks_, reporter_, restorer_,
                     tier.get());
  const auto load = [this](CheckedRestore& found) {
    require_steps_for(found.options.changes, found.origin.entry.step(), settings_.total_steps);
    apply(found);
  };
  Start start;
  std::string local_save;
  if (state_.position().is_chosen_start) {
    start = last_restore_;
    require_steps_for(start.changed_options, start.step, settings_.total_steps);
    finder.accept(state_.step());
  } else if (auto found = finder.find_and_take(request, check, load)) {
    if (found->is_local) local_save = found->origin.entry.path.filename();
    start = go_on_from(std::move(*found), request.scope, Continuation::resume);
  } else {
    start_afresh();
  }
  if (!local_save.empty()) make_up_for_lost_saves(start.step);

  state_.require_all_restored(items_);
  require_nothing_dropped(state_.position().dropped);
  saver_.continue_history_from_restore();
  ranks_.broadcast({"on_train_begin"}, [&] {
    repository_.take_run();
    repository_.home().mark_final("");
  });
  if (tier) saves_.local.begin(std::move(tier), std::move(local_save));
  return start;
}

LoadReport StateLoader::load_weights(const std::string& source, const LoadOptions& options) {
  std::ignore = items_.at(options.item);
  save_before_loading();
  WeightLoader loader(settings_, repository_, ranks_, reporter_, items_, chooser_);
  auto weights = loader.read(source, source_item(options));
  auto checked = loader.check(std::move(weights), options, state_.has_starting_weights());
  rehearsal_.loaded_weights();
  state_.weights_loaded();
  state_.loading([&] { restorer_.apply(checked.load, saves_.queue.memory()); });
  saves_.record.forget_divergence();
  items_.note_non_finite(options.item, ranks_.threads());
  if (settings_.trainable_only) note_starting_weights();
  return checked.report;
}

void StateLoader::apply(CheckedRestore& checked) {
  state_.loading([&] { restorer_.apply(checked.load, saves_.queue.memory()); });
}

Start StateLoader::go_on_from(CheckedRestore checked, const Scope& scope,
                              Continuation continuation) {
  const auto& origin = checked.origin;
  const auto& manifest = origin.entry.manifest;
  auto dropped = ranks_.broadcast({"the check of a checkpoint"}, [&] {
    if (continuation == Continuation::resume) {
      history_.continue_from(origin);
    } else if (continuation == Continuation::rollback) {
      history_.roll_back(origin);
      repository_.update_pointer(settings_.pointer);
    }
    // An item that the setting skips is given up, whatever this one restore skips.
    auto unwanted = scope;
    std::ranges::copy(settings_.skip, std::back_inserter(unwanted.skip));
    return dropped_items(origin.entry, unwanted);
  });
  if (continuation != Continuation::deferred) saves_.start_over();
  state_.history_continued();

  if (continuation != Continuation::resume) apply(checked);
  last_restore_ = restorer_.note_and_report(checked, scope);

  saves_.record.forget_divergence();
  LoopState::Position position{.step = manifest.step,
                               .epoch = manifest.epoch,
                               .is_mid_epoch = manifest.is_mid_epoch,
                               .dropped = std::move(dropped)};
  if (continuation == Continuation::deferred) position.pending_origin = origin;
  if (checked.is_local) position.weights = LiveWeights::trained;  // The home lacks this step.
  for (const auto& [name, item] : manifest.items) {
    if (!items_.contains(name)) position.untracked.push_back(name);
  }
  state_.restored(std::move(position), environment_.now());
  annotations_.progress = manifest.progress;
  rehearsal_.restored(manifest.step, ranks_.is_main());
  return last_restore_;
}

boost::json::object StateLoader::terms(const Scope& scope) const {
  if (ranks_.is_alone()) return {};
  boost::json::object items;
  const auto contracts = items_.contracts(scope);
  for (const auto& [name, sharing] : items_.sharing(scope))
    items[name] = {{"sharing", to_string(sharing)}, {"contract", contracts.at(name)}};
  return {{"settings", shared_settings(settings_)},
          {"contract", annotations_.contract},
          {"items", items}};
}

RestoreRequest StateLoader::request_for(Scope scope, Renames rename) const {
  return {std::move(scope), annotations_.contract, std::move(rename),
          state_.has_starting_weights()};
}

void StateLoader::note_starting_weights() {
  if (state_.has_starting_weights()) items_.note_starting_weights(ranks_.threads());
}

void StateLoader::lock_run() {
  ranks_.broadcast({"on_train_begin", terms(scope_of(settings_))}, [&] {
    repository_.lock();
    history_.require_free_names();
    repository_.list_mirror();
  });
  require_same_folder(ranks_, environment_.disk, settings_.dir);
  ranks_.set_host_share(ranks_.scatter({"on_train_begin"}, this_host, shares_of));
}

void StateLoader::check_start(const Origin* origin, const RunView& run, const Scope& scope) {
  if (origin != nullptr) {
    require_nothing_dropped(dropped_items(origin->entry, scope));
    std::ignore = history_.require_nothing_ahead(*origin, run);
    return;
  }
  state_.require_untrained();
  items_.require_valid(scope);
  history_.require_fresh_start_allowed(run.catalog());
}

void StateLoader::start_afresh() {
  ranks_.broadcast({"on_train_begin"}, [&] { history_.start_afresh(); });
  for (const auto& name : items_.names({})) items_.note_non_finite(name, ranks_.threads());
  saves_.start_over();
  state_.started_afresh(environment_.now());
}

/// A save to the home that was due may have been lost with the job. If it is by the clock, failures
/// must not put it off for ever.
void StateLoader::make_up_for_lost_saves(Step resumed) {
  Metrics metrics;  // The main rank's count.
  const auto [last_saved, has_earned_a_place] = ranks_.broadcast({"on_train_begin"}, [&] {
    const auto& run = repository_.home().contents();
    if (const auto& local = run.journal.local; local && local->awaited.contains(resumed))
      metrics = local->awaited.at(resumed);
    const auto* last = newest_healthy(run.history);
    return std::pair(last != nullptr ? std::min(last->step(), resumed) : 0, !metrics.empty());
  });
  if (has_earned_a_place) state_.evaluated(resumed, metrics);
  state_.schedule.step_reached(last_saved, resumed);
  state_.automatic_schedule.step_reached(last_saved, resumed);
  if (timer_seconds(settings_)) state_.timed_schedule().request();
}

void StateLoader::save_before_loading() {
  saves_.queue.wait();
  if (!state_.is(Lifecycle::training) || state_.is_half_restored() || !saver_.has_unsaved_step())
    return;
  if (!settings_.save_final || state_.is(Phase::updating)) {
    reporter_.post_skipped(
        state_.step(), cat("other weights are being loaded, and ",
                           settings_.save_final ? "an update is half done" : "save_final=false"));
    return;
  }
  try {
    if (!saver_.save_and_wait_if_unsaved(StepSaver::Occasion::before_loading))
      saves_.record.throw_failure();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unhealthy) throw;  // NaN is a reason to load, not to wait.
    saves_.queue.wait();
  }
}

std::vector<std::string> StateLoader::dropped_items(const Entry& entry, const Scope& scope) {
  auto dropped = items_.dropped(scope, entry.manifest);
  // What another run holds is in no danger from this one's retention.
  if (!dropped.empty() && entry.tier != Entry::local_tier &&
      !contains(repository_.view_home().catalog().history, entry))
    dropped.clear();
  return dropped;
}

}  // namespace stepkeep
