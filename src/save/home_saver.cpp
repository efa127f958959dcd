#include "save/home_saver.hpp"

#include "ranks/same_folder.hpp"

namespace stepkeep {

/// One save's place in the home.
class HomeSaver::Target final : public SaveTarget {
 public:
  explicit Target(HomeSaver& saver) : saver_(saver) {}

  [[nodiscard]] Round round(std::string name) const override {
    return {std::move(name), {}, Channel::background};
  }
  [[nodiscard]] Path root() const override { return saver_.settings_.dir; }
  [[nodiscard]] bool is_shared_folder() const override {
    return saver_.repository_.disk().is_open_to_writers(root());
  }

  void enter(const Path& staged) override {
    if (!saver_.ranks_.is_main()) require_visible(saver_.repository_.disk(), staged);
  }

  void leave(const Path& staged) override {
    // Where hosts cache a shared folder, each must flush its own entries.
    if (!saver_.ranks_.is_main()) saver_.repository_.disk().sync_folder(staged);
  }

  Place stage(const Manifest& manifest) override {
    staged_ = std::make_unique<HistoryWriter::StagedSave>(saver_.history_.stage(manifest));
    const auto& entry = staged_->entry;
    return {.staged = staged_->folder.filename(),
            .destination = entry.path.filename(),
            .is_skipped = staged_->mode == PublishMode::skip,
            .is_saved = entry.step() == manifest.step && !entry.manifest.partial};
  }

  Originals originals() override { return saver_.repository_.originals_for(staged_->entry); }

  Manifest publish(std::vector<Contribution> written, SliceIndexes& indexes) override {
    auto manifest =
        saver_.history_.publish(*staged_, std::move(written), indexes, saver_.stall_.take());
    is_published_ = true;
    saver_.reporter_.attempt(manifest.step, root(),
                             [&] { saver_.repository_.update_pointer(saver_.settings_.pointer); });
    return manifest;
  }

  /// Removes what is staged and not published.
  void abandon() noexcept {
    if (staged_ && !is_published_) saver_.repository_.home().abandon(staged_->folder);
  }

  /// After `publish`: deletes what the checkpoint has replaced, and what retention drops.
  void prune() {
    if (staged_) saver_.history_.clean_up_after(*staged_);
  }

 private:
  HomeSaver& saver_;
  std::unique_ptr<HistoryWriter::StagedSave> staged_;  ///< On the main rank.
  bool is_published_ = false;  ///< It stays so, even if the other ranks cannot be told.
};

std::optional<Path> HomeSaver::save(SaveJob job) {
  const auto step = job.manifest.step;
  const bool prunes = job.prunes;
  const auto after_commit = std::move(job.after_commit);
  const auto target = std::make_shared<Target>(*this);
  auto hold = history_.may_be_irreplaceable(job.manifest) ? record_.hold_local_saves() : nullptr;
  job.overlaps &= hold == nullptr;  // An overlap may be called off.

  // Plan.
  if (job.is_periodic) record_.note_attempt(step);
  auto planned = stages_.plan(job, *target, last_plan_.take());
  auto destination = planned.destination;
  if (report_if_called_off(planned))
    return planned.orders.is_unfinished ? std::nullopt : std::optional(destination);
  reporter_.post({.kind = Event::Kind::started, .step = step, .path = destination});

  // Lay out the snapshot. The copy comes last, because its writer must be running by then.
  const auto snapshot = stages_.prepare_snapshot(std::move(job), planned, *target, queue_.memory());
  if (const auto bytes = queue_.memory().take_unpinned_bytes()) {
    reporter_.warn(step, {},
                   cat("the CUDA driver refuses to pin ", format_bytes(bytes),
                       " of the snapshot, so saves stall training for longer"));
  }
  const auto saved_before = record_.note_saving(step, planned.manifest.partial);
  auto in_background = [=, this, plan = std::move(planned), hold = std::move(hold)]() mutable {
    // Write and publish.
    std::optional<Published> published;
    try {
      plan = stages_.confirm_presumed_orders(std::move(plan), *target);
      if (report_if_called_off(plan)) {
        snapshot->abort(std::make_exception_ptr(std::exception()));
      } else {
        published = stages_.write_and_publish(plan, *snapshot, *target);
        if (!published) {
          target->abandon();
          ask_for_another_save(plan, plan.why_called_off);
        }
      }
    } catch (...) {
      snapshot->abort(std::current_exception());
      target->abandon();
      record_.note_failure(std::current_exception());
      reporter_.fail_later(step, destination);
    }
    is_using_memory_ = false;
    hold.reset();
    repository_.pause_pruning(!published || !prunes);
    if (!published) {
      record_.note_lost(saved_before);
      return;
    }
    report_commit(step, *published);

    // Prune, export and upload.
    reporter_.attempt(step, settings_.dir, [&] { target->prune(); });
    if (after_commit && ranks_.is_main()) after_commit(repository_.home().history());
    uploads_.begin();
    record_.note_seconds(stages_.busy_seconds(plan, *published));
    last_plan_.set(std::move(plan));
  };
  try {
    // One of several ranks keeps in step after a failure, and all fail when they publish.
    if (snapshot->failure && ranks_.is_alone()) std::rethrow_exception(snapshot->failure);
    is_using_memory_ = true;
    queue_.post(SaveQueue::Thread::home, std::move(in_background));
  } catch (...) {
    is_using_memory_ = false;
    record_.note_lost(saved_before);
    target->abandon();
    throw;
  }
  queue_.take_snapshot(snapshot);
  return destination;
}

bool HomeSaver::report_if_called_off(const SavePlan& plan) {
  const auto& orders = plan.orders;
  std::string reason;
  if (orders.must_retry) {
    ask_for_another_save(plan,
                         "a callback has failed on some rank, or the ranks' shares have changed");
    return true;
  }
  if (orders.is_unfinished) {
    reason = "a callback has failed in this step";
  } else if (orders.place.is_skipped) {
    reason = "it exists, and on_existing=skip";
    if (orders.place.is_saved) record_.note_saving(plan.step(), false);
  } else {
    return false;
  }
  reporter_.post({Event::Kind::skipped, plan.step(), plan.destination, std::move(reason)});
  return true;
}

void HomeSaver::ask_for_another_save(const SavePlan& plan, std::string_view reason) {
  if (ranks_.is_main()) record_.ask_for_save();
  reporter_.post(
      {Event::Kind::skipped, plan.step(), plan.destination, cat(reason, "; another save follows")});
}

void HomeSaver::report_commit(Step step, const Published& published) {
  const auto& [path, bytes, unhealthy, seconds, idle_seconds] = published;
  if (!unhealthy.empty()) reporter_.warn(step, path, cat("marked unhealthy: there is ", unhealthy));
  reporter_.post({Event::Kind::committed, step, path, "", bytes, seconds});
  record_.note_commit();
  if (unhealthy.empty() || settings_.on_nan != OnNan::stop) return;
  record_.note_divergence(
      {ErrorCode::unhealthy,
       cat("training has diverged by step ", step, ": there is ", unhealthy, ". ", path,
           " is kept, and flagged. A restart resumes from the last healthy checkpoint. ",
           "To train on regardless, set on_nan=flag")});
}

}  // namespace stepkeep
