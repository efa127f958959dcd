#include "run/evaluations.hpp"

#include "format/keywords.hpp"

namespace stepkeep {

void Evaluations::add(Step step, const Metrics& metrics) {
  metric_watch_.note(metrics);
  const bool is_recorded = !state_.has_written() && record_for_saved_step(step, metrics);
  const bool is_past = step <= state_.step();
  if (!is_recorded && is_past &&
      (state_.position().pending_origin || state_.is(LiveWeights::invalid))) {
    reporter_.post_skipped(step,
                           "metrics are not recorded for weights that were loaded in mid-run");
    return;
  }
  state_.evaluated(step, metrics);
  const bool awaits_start = step == 0 && state_.is(Lifecycle::created);
  if (!is_recorded && !awaits_start && (is_past || saves_.record.has_saved(step)))
    take_metrics(step, metrics);
}

void Evaluations::take_early_metrics() {
  const auto& early = state_.position().metrics;
  if (early.contains(state_.step())) take_metrics(state_.step(), early.at(state_.step()));
}

bool Evaluations::record_for_saved_step(Step step, const Metrics& metrics) {
  const auto history = repository_.view_home().catalog().history;
  const auto& origin = state_.position().pending_origin;
  if (history.empty() || (origin && !contains(history, origin->entry)) ||
      state_.is(LiveWeights::invalid))
    return false;
  const bool is_saved = std::ranges::count(history, step, &Entry::step) > 0;
  if (is_saved && (origin || keyword_of(settings_.resume) != Keyword::never)) {
    if (!ranks_.is_main()) return true;
    saves_.queue.wait();
    const auto brief = repository_.lock_briefly();
    repository_.home().add_metrics(history.back().manifest.run_id, step, metrics);
    return true;
  }
  if (step > state_.step() && (is_saved || !origin || step < history.back().step())) {
    reporter_.post_skipped(step,
                           cat("its metrics are not recorded unless this process saves it, as ",
                               is_saved ? "resume=never" : "the run has no checkpoint of it"));
  }
  return false;
}

void Evaluations::take_metrics(Step step, const Metrics& metrics) {
  // The main rank's metrics count, and only `keep_best` makes them the others' business.
  if (!settings_.keep_best) {
    if (ranks_.is_main()) rank_or_attach(step, metrics);
  } else if (ranks_.broadcast({"on_evaluation", {{"step", step}}},
                              [&] { return rank_or_attach(step, metrics); })) {
    state_.start_is_worth_saving();
    state_.schedule.request();
  } else {
    saves_.uploads.request();  // Without its metric, the mirror would prune the best checkpoint.
  }
}

bool Evaluations::rank_or_attach(Step step, const Metrics& metrics) {
  const bool is_live = state_.is(Lifecycle::training) && step == state_.step() &&
                       !state_.is(LiveWeights::invalid) && state_.is(Phase::between_updates);
  const auto is_saved_start = [&] {
    if (!state_.is(LiveWeights::as_started)) return false;
    saves_.queue.wait();
    return history_.has_step(step);
  };
  if (is_live && !saver_.has_lasting_save(step) && !is_saved_start()) {
    if (would_rank(metrics)) return true;
    if (!saves_.record.has_saved(step)) return false;
  }
  attach(step, metrics);
  return false;
}

bool Evaluations::would_rank(const Metrics& metrics) {
  // Most metrics fail the first test, and then training need not wait for a save that is under way.
  if (!history_.may_rank(metrics)) return false;
  // Not for a local save, which may need the other ranks' trainers.
  saves_.queue.wait(SaveQueue::Thread::home);
  return history_.would_rank(metrics);
}

void Evaluations::attach(Step step, const Metrics& metrics) {
  if (!repository_.home().is_locked()) {
    saves_.queue.wait();
    repository_.lock(HomeTier::Purpose::tidy);
  }
  auto hold = history_.may_rank(metrics) ? saves_.record.hold_local_saves() : nullptr;
  // The job may outlive this object, but not what it refers to.
  saves_.queue.post(SaveQueue::Thread::home,
                    [&reporter = reporter_, &history = history_, dir = settings_.dir, step, metrics,
                     hold = std::move(hold)]() mutable {
                      reporter.attempt(step, dir, [&] { history.add_metrics(step, metrics); });
                      hold.reset();
                    });
}

void Evaluations::note_saved_metrics() {
  for (const auto& entry : repository_.home().history()) metric_watch_.note(entry.manifest.metrics);
}

void Evaluations::count_save() {
  if (settings_.keep_best && metric_watch_.count_save()) warn_of_missing_metric();
}

void Evaluations::warn_of_missing_metric() {
  auto warning = metric_watch_.take_warning();
  if (!warning.empty() && ranks_.is_main()) reporter_.post({.message = std::move(warning)});
}

}  // namespace stepkeep
