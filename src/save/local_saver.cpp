#include "save/local_saver.hpp"

#include "format/names.hpp"
#include "ranks/move_files.hpp"

namespace stepkeep {

/// One save's place on the nodes. Each rank writes to its own node, and the manifest counts as one
/// of the main rank's files.
class LocalSaver::Target final : public SaveTarget {
 public:
  explicit Target(LocalSaver& saver)
      : saver_(saver), tier_(*saver.tier_), stop_(saver.cancelled_.get_token()) {}

  [[nodiscard]] Round round(std::string name) const override {
    return {std::move(name), {}, Channel::local, stop_};
  }
  [[nodiscard]] Path root() const override { return tier_.folder().path(); }
  [[nodiscard]] bool is_shared_folder() const override { return false; }

  void enter(const Path& staged) override {
    tier_.folder().create();
    saver_.disk_.ensure_folder(staged);
  }

  void leave(const Path& staged) override { saver_.disk_.sync_folder(staged); }

  Place stage(const Manifest& manifest) override {
    saver_.history_.require_no_loss();
    if (saver_.record_.holds_local_saves()) return {.is_skipped = true};
    entry_.manifest = manifest;
    saver_.history_.label(entry_.manifest);
    entry_.manifest.id = names::random_id();
    entry_.manifest.created_at = timestamp_now();
    entry_.name = NodeFolder::name_for(entry_.manifest);
    entry_.path = root() / entry_.name;
    return {.staged = entry_.name, .destination = entry_.name};
  }

  /// Throws Error{unhealthy}, so that a good save stays.
  Manifest publish(std::vector<Contribution> written, SliceIndexes& indexes) override {
    saver_.history_.require_no_loss();
    const auto& disk = saver_.disk_;
    for (const auto& contribution : written) {
      const auto names = std::views::keys(contribution.files);
      written_.emplace_back(names.begin(), names.end());
    }
    const auto folder = entry_.path;
    Draft draft(disk, folder, entry_, saver_.settings_);
    draft.add(std::move(written), indexes);
    if (!draft.entry.is_healthy())
      fail(ErrorCode::unhealthy, "there is ", draft.entry.manifest.unhealthy);
    entry_ = std::move(draft).complete(indexes);
    disk.write_file(folder / names::checksums, encode_checksums(entry_.checksums));
    disk.sync_folder(folder);
    written_[0].insert({std::string(names::manifest), std::string(names::checksums)});
    if (entry_.has_sha256_sums()) written_[0].emplace(names::sha256_sums);
    for (const auto& [name, item] : entry_.manifest.items) {
      if (!item.slice_index.empty()) written_[0].insert(item.slice_index);
    }
    return entry_.manifest;
  }

  /// After `publish`, on every rank: returns once the neighbours have their copies.
  void copy_to_neighbours(const Path& folder) {
    const auto copying = round("the copying of a local save");
    const auto transfers = saver_.ranks_.scatter(
        copying, [] {},
        [&](const auto&) { return plan_copies(entry_, written_, tier_.nodes(), tier_.copies()); });
    saver_.ranks_.on_all(copying, [&] { tier_.move(transfers, folder); });
  }

 private:
  LocalSaver& saver_;
  const LocalTier& tier_;
  std::stop_token stop_;
  // On the main rank.
  Entry entry_;
  std::vector<FileNames> written_;  ///< By rank.
};

void LocalSaver::begin(std::unique_ptr<LocalTier> tier, std::string resumed) {
  queue_.wait();
  tier_ = std::move(tier);
  take_nodes(std::move(resumed));
}

void LocalSaver::take_nodes(std::string resumed) {
  NodeFolder::Note note{.dir = settings_.dir};
  std::tie(note.job, note.run_id) = ranks_.broadcast({"the start of local saves"}, [&] {
    const auto local = history_.begin_local_saves(resumed);
    return std::pair(local.job, local.run_id);
  });
  job_ = note.job;
  has_begun_ = true;
  note_.reset();
  // No rank may write a save into a folder that is still being cleared.
  ranks_.on_all({"the start of local saves"}, [&] {
    tier_->on_node([&](const NodeFolder& folder) { note_ = folder.take(note, resumed); });
  });
  kept_.lock()->name = std::move(resumed);
}

void LocalSaver::keep_only(const std::string& name) const {
  tier_->on_node([&](const NodeFolder& folder) { folder.keep_only(name, job_); });
}

void LocalSaver::wait_for_turn() {
  queue_.wait(SaveQueue::Thread::local);
  if (has_begun_) return;
  queue_.wait(SaveQueue::Thread::home);
  take_nodes("");
}

void LocalSaver::save(SaveJob job, StagingBuffer* memory) {
  const auto step = job.manifest.step;
  const auto target = std::make_shared<Target>(*this);

  // Plan.
  auto last = std::exchange(kept_.lock()->plan, std::nullopt);
  auto planned = stages_.plan(job, *target, std::move(last));
  if (report_if_called_off(planned)) return;

  // Lay out the snapshot. The copy comes last, because its writer must be running by then.
  const bool streams = memory == nullptr;
  if (streams) memory = spare_memory_ ? &*spare_memory_ : &spare_memory_.emplace();
  const auto snapshot =
      stages_.prepare_snapshot(std::move(job), planned, *target, *memory, streams);
  queue_.post(SaveQueue::Thread::local, [=, this, plan = std::move(planned)]() mutable {
    try {
      // Write and publish.
      plan = stages_.confirm_presumed_orders(std::move(plan), *target);
      if (report_if_called_off(plan)) {
        snapshot->abort(std::make_exception_ptr(std::exception()));
        return;
      }
      const auto published = stages_.write_and_publish(plan, *snapshot, *target);
      if (!published) {
        reporter_.post({Event::Kind::skipped, step, settings_.local_dir, plan.why_called_off});
        keep_only(kept_.lock()->name);
        if (ranks_.is_main()) record_.ask_for_save();
        return;
      }

      // Copy and prune.
      target->copy_to_neighbours(published->path);
      keep_only(published->path.filename());
      const auto seconds = stages_.busy_seconds(plan, *published);
      kept_.set({published->path.filename(), std::move(plan)});
      reporter_.post(
          {Event::Kind::saved_locally, step, published->path, "", published->bytes, seconds});
    } catch (...) {
      snapshot->abort(std::current_exception());
      give_up(step);
    }
  });
  queue_.take_snapshot(snapshot);
}

bool LocalSaver::report_if_called_off(const SavePlan& plan) {
  if (plan.orders.place.is_skipped) return true;
  if (!plan.orders.is_unfinished && !plan.orders.must_retry) return false;
  reporter_.post({Event::Kind::skipped, plan.step(), settings_.local_dir,
                  "a callback has failed on some rank, or the ranks' shares have changed"});
  return true;
}

void LocalSaver::give_up(Step step) {
  const auto error = as_error(std::current_exception());
  // Other nodes may hold this save for whole by now, and have deleted the one before.
  if (cancelled_.stop_requested()) return;
  if (error.code() == ErrorCode::rank_failed || error.code() == ErrorCode::locked) {
    reporter_.fail_later(step, settings_.local_dir);
    return;
  }
  // A save to `dir` then finds the same, keeps the evidence, and stops the run.
  if (error.code() == ErrorCode::unhealthy && settings_.on_nan == OnNan::stop)
    record_.ask_for_save();
  const auto kept = kept_.lock();
  if (!std::exchange(kept->is_failing, true)) {
    reporter_.warn(step, settings_.local_dir,
                   cat("the local save has failed, and each later one tries again. ",
                       "Saves to dir go on. ", error.what()));
  }
  keep_only(kept->name);
}

void LocalSaver::remove_all() {
  note_.reset();
  if (tier_) tier_->on_node(&NodeFolder::remove);
}

void LocalSaver::end() {
  constexpr std::chrono::seconds patience{3};
  if (!queue_.wait_briefly(SaveQueue::Thread::local, patience)) cancelled_.request_stop();
  queue_.drain(SaveQueue::Thread::local);
  tier_.reset();
  cancelled_ = {};
  has_begun_ = false;
  note_.reset();
  spare_memory_.reset();
  kept_.set({});
}

}  // namespace stepkeep
