#include "run/local_saves.hpp"

namespace stepkeep {

void LocalSaves::follow(LocalSeries series, std::string resumed) {
  series_ = std::move(series);
  kept_ = std::move(resumed);
  tier_.keep_only(kept_);
}

std::shared_ptr<PendingSave> LocalSaves::begin(const std::function<SaveJob()>& prepare,
                                               StagingBuffer* buffer) {
  target_ = std::make_shared<LocalTarget>(run_, tier_, series_, cancelled_.get_token());
  auto save = std::make_shared<PendingSave>(run_, target_, std::exchange(last_save_, std::nullopt));
  const auto& orders = save->begin(prepare, true);
  if (orders.is_unfinished || orders.is_put_off) {
    report_skipped(save->step());
    return nullptr;
  }
  save->plan(buffer != nullptr ? *buffer : spare_buffer_, buffer == nullptr);
  return save;
}

void LocalSaves::finish(PendingSave& save) noexcept {
  run_.reporter.attempt(save.step(), run_.settings.local_dir, [&] {
    try {
      auto event = save.commit();
      if (event.kind != Event::Kind::saved_locally) {
        report_skipped(save.step());
        return;
      }
      target_->copy_to_neighbours(event.path);
      kept_ = event.path.filename();
      tier_.keep_only(kept_);
      last_save_ = save.take_record();
      is_failing_ = false;
      event.seconds = save.busy_seconds();
      run_.reporter.post(event);
    } catch (...) {
      give_up(save.step());
    }
  });
}

void LocalSaves::report_skipped(Step step) {
  run_.reporter.post({Event::Kind::skipped, step, run_.settings.local_dir,
                      "a callback has failed on some rank, or the ranks' shares have changed"});
}

void LocalSaves::give_up(Step step) {
  const auto error = as_error(std::current_exception());
  // Other nodes may hold this save for whole by now, and have deleted the one before.
  if (cancelled_.stop_requested()) return;
  if (error.code() == ErrorCode::rank_failed) throw;
  // A save to `dir` then finds the same, keeps the evidence, and stops the run.
  if (error.code() == ErrorCode::unhealthy && run_.settings.on_nan == OnNan::stop)
    run_.save_requested = true;
  if (!std::exchange(is_failing_, true)) {
    run_.reporter.post({Event::Kind::warning, step, run_.settings.local_dir,
                        cat("the local save has failed, and each later one tries again. ",
                            "Saves to dir go on. ", error.what())});
  }
  tier_.keep_only(kept_);
}

}  // namespace stepkeep
