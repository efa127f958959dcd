#include "run/save_engine.hpp"

namespace stepkeep {

Repository& SaveEngine::repository() {
  wait();
  return repository_;
}

StagingBuffer& SaveEngine::buffer() {
  wait();
  return buffer_ ? *buffer_ : buffer_.emplace();
}

void SaveEngine::warm_up(std::vector<CapturedItem> items) {
  const auto plan = plan_for(std::move(items), run_.settings,
                             lanes_of(run_.settings, run_.host_share), run_.ranks.rank_info());
  const auto need = staging_need(plan.files, run_.settings, run_.host_share);
  auto& memory = buffer();
  warming_ = {};
  local_jobs_.post([&memory, need, threads = run_.threads(), stop = warming_.get_token()] {
    best_effort([&] {  // The save will try again, and report.
      memory.warm(need.bytes, threads, stop);
      if (need.device) memory.pin(*need.device);
    });
  });
}

void SaveEngine::end_overlap() {
  if (!overlapping_) return;
  const auto waiting = run_.waiting.run();
  std::exchange(overlapping_, nullptr)->pipeline()->end_overlap();
}

void SaveEngine::end_overlap_if_copied() {
  if (overlapping_ && overlapping_->pipeline()->has_copied()) end_overlap();
}

void SaveEngine::spoil_overlap() {
  if (!overlapping_) return;
  overlapping_->pipeline()->abort(std::make_exception_ptr(
      Error(ErrorCode::invalid_use,
            cat("step ", overlapping_->step(), " was not saved: mode=overlap needs ",
                "on_before_optimizer_step before every update, and the next one came without. ",
                "Call that hook, or use mode=async"))));
  end_overlap();
}

void SaveEngine::wait_for(Background& jobs) {
  const auto waiting = run_.waiting.run();
  warming_.request_stop();
  end_overlap();
  while (!jobs.is_idle(Interrupt::interval)) run_.interrupt.check();
  jobs.drain();
}

void SaveEngine::wait() {
  wait_for(local_jobs_);
  wait_for(background_);
}

void SaveEngine::wait_alone() {
  const auto step = std::exchange(last_overlapped_step_, std::nullopt);
  if (step && !run_.ranks.is_alone() && !is_idle()) run_.ranks.messenger().announce_wait(*step);
  wait();
}

void SaveEngine::update_mirror() {
  if (run_.settings.mirror.empty()) return;
  background_.post(
      [this] { run_.reporter.attempt(-1, run_.settings.dir, [&] { replicator_.catch_up(); }); });
}

void SaveEngine::wait_for_mirror() {
  wait();
  replicator_.wait(run_.interrupt.check);
  if (repository_.take_has_spared() && repository_.home().is_locked()) {
    run_.reporter.attempt(-1, run_.settings.dir, [&] { history_.prune(); });
  }
}

double SaveEngine::slowest_seconds(double guess) const {
  const auto or_guess = [&](double timed) { return timed > 0 ? timed : guess; };
  return or_guess(slowest_seconds_) +
         (run_.settings.mirror.empty() ? 0 : or_guess(replicator_.slowest_seconds()));
}

void SaveEngine::start_over() {
  wait();
  saved_step_ = highest_step_ = -1;
  has_local_series_ = false;
}

void SaveEngine::note_saved(Step step) {
  saved_step_ = step;
  highest_step_ = std::max(highest_step_, step);
}

void SaveEngine::release(bool waits_for_mirror) {
  end_local_saves();
  background_.drain();
  replicator_.stop(waits_for_mirror);
  repository_.unlock();
  buffer_.reset();
  last_save_.reset();
}

void SaveEngine::throw_unresolved() {
  if (!unresolved_) return;
  run_.reporter.take_failure();  // The caller would hear of it twice, or of an older one next.
  std::rethrow_exception(std::exchange(unresolved_, nullptr));
}

std::optional<Path> SaveEngine::save(Step step, bool is_periodic,
                                     const std::function<SaveJob()>& prepare) {
  const auto target = std::make_shared<HomeTarget>(run_, repository(), history_);
  const auto save =
      std::make_shared<PendingSave>(run_, target, std::exchange(last_save_, std::nullopt));
  if (is_periodic) highest_step_ = std::max(highest_step_, step);  // Some ranks may go ahead.
  const auto& orders = save->begin(prepare, is_periodic);
  auto destination = save->destination();
  if (orders.is_unfinished || orders.is_put_off) {
    run_.reporter.post({Event::Kind::skipped, step, destination,
                        std::string(orders.is_put_off ? why_put_off : why_unfinished)});
    return orders.is_put_off ? std::optional(destination) : std::nullopt;
  }
  if (orders.place.is_skipped) {
    if (orders.place.is_saved) note_saved(step);
    run_.reporter.post(
        {Event::Kind::skipped, step, destination, "it exists, and on_existing=skip"});
    return destination;
  }

  run_.reporter.post({.kind = Event::Kind::started, .step = step, .path = destination});
  const Step saved_before = saved_step_;
  try {
    if (!save->job().manifest.partial) note_saved(step);
    save->plan(buffer());
    is_buffer_taken_ = true;
    background_.post([this, save, target, saved_before] {
      if (!finish_in_background(*save, *target)) saved_step_ = saved_before;
    });
  } catch (...) {
    saved_step_ = saved_before;
    is_buffer_taken_ = false;
    target->abandon();
    throw;
  }
  take_snapshot(save);
  return destination;
}

void SaveEngine::take_snapshot(const std::shared_ptr<PendingSave>& save) {
  if (auto* pipeline = save->pipeline(); pipeline != nullptr && save->job().overlap) {
    pipeline->begin_overlap();
    overlapping_ = save;
    last_overlapped_step_ = save->step();
  } else if (pipeline != nullptr) {
    pipeline->snapshot();
  }
  if (run_.settings.mode == Mode::sync) wait();
}

LocalTier& SaveEngine::local_tier() {
  if (!local_) local_ = std::make_unique<LocalSaves>(run_);
  return local_->tier();
}

void SaveEngine::begin_local_saves(std::string resumed) {
  wait();
  local_tier();
  LocalSeries series;
  run_.ranks.broadcast({"the start of local saves"},
                       [&] { series = history().begin_local_series(); });
  local_->follow(std::move(series), std::move(resumed));
  has_local_series_ = true;
}

void SaveEngine::save_locally(const std::function<SaveJob()>& prepare) {
  if (!has_local_series_) begin_local_saves();
  wait_for(local_jobs_);
  auto& local = *local_;
  auto& memory = buffer_ ? *buffer_ : buffer_.emplace();
  const auto save = local.begin(prepare, is_buffer_taken_ ? nullptr : &memory);
  if (!save) return;
  local_jobs_.post([&local, save] { local.finish(*save); });
  take_snapshot(save);
}

void SaveEngine::end_local_saves() {
  constexpr std::chrono::seconds patience{3};
  warming_.request_stop();
  end_overlap();
  if (local_ && !local_jobs_.is_idle(patience)) local_->cancel();
  local_jobs_.drain();
  local_.reset();
  has_local_series_ = false;
}

void SaveEngine::clear_local_saves() {
  wait();
  const auto end_series = [&] {
    const auto* last = newest(repository().home().history());
    if (last != nullptr && !last->is_healthy()) return false;
    history_.end_local_series();
    return true;
  };
  if (local_ && run_.ranks.broadcast({"on_train_end"}, end_series)) local_->tier().keep_only("");
}

bool SaveEngine::finish_in_background(PendingSave& save, HomeTarget& target) noexcept {
  bool committed = false;
  run_.reporter.attempt(save.step(), save.destination(), [&] {
    try {
      const auto outcome = save.commit();
      committed = outcome.kind == Event::Kind::committed;
      run_.reporter.post(outcome);
    } catch (...) {
      unresolved_ = std::current_exception();
      has_diverged_ = false;
      throw;
    }
  });
  is_buffer_taken_ = false;
  repository_.pause_pruning(!committed || !save.job().prune);
  if (!committed) return false;
  unresolved_ = nullptr;
  stop_if_unhealthy(save);
  last_save_ = save.take_record();
  run_.reporter.attempt(save.step(), run_.settings.dir, [&] { target.clean_up(); });
  run_.reporter.attempt(-1, run_.settings.dir, [&] { replicator_.catch_up(); });
  slowest_seconds_ = std::max<double>(slowest_seconds_, save.busy_seconds());
  return true;
}

void SaveEngine::stop_if_unhealthy(const PendingSave& save) {
  has_diverged_ = run_.settings.on_nan == OnNan::stop && !save.unhealthy().empty();
  if (!has_diverged_) return;
  unresolved_ = std::make_exception_ptr(Error(
      ErrorCode::unhealthy,
      cat("training has diverged by step ", save.step(), ": there is ", save.unhealthy(), ". ",
          save.destination(), " is kept, and flagged. A restart resumes from the last healthy ",
          "checkpoint. To train on regardless, set on_nan=flag")));
  run_.reporter.keep_failure(unresolved_);
}

void SaveEngine::forget_divergence() {
  wait();
  if (std::exchange(has_diverged_, false))
    run_.reporter.drop_failure(std::exchange(unresolved_, nullptr));
}

void SaveEngine::add_metrics(Step step, Metrics metrics) {
  if (!repository_.home().is_locked()) repository().lock(HomeTier::Purpose::tidy);
  background_.post([this, step, metrics = std::move(metrics)] {
    run_.reporter.attempt(step, run_.settings.dir, [&] { history_.add_metrics(step, metrics); });
  });
}

bool SaveEngine::would_rank(const Metrics& metrics) {
  // Most metrics fail the first test, and then training need not wait for a save that is under way.
  if (!history_.may_rank(metrics)) return false;
  wait_for(background_);  // Not for a local save, which may need the other ranks' trainers.
  return history_.would_rank(metrics);
}

}  // namespace stepkeep
