#pragma once

#include "base/background.hpp"
#include "run/home_target.hpp"
#include "run/local_saves.hpp"
#include "save/replicator.hpp"

namespace stepkeep {

/// Runs one rank's saves. All after the snapshot happens in the background, one job at a time, and
/// failures there go to the Reporter. Local saves go on beside those jobs. The caller can interrupt
/// every call that waits but `release`.
class SaveEngine {
 public:
  explicit SaveEngine(RunContext& run) : run_(run) {}

  /// These three wait until no job is under way. The first two are for the main rank.
  Repository& repository();
  HistoryWriter& history() { return repository(), history_; }
  StagingBuffer& buffer();
  /// This one does not wait.
  RunView view_home() { return repository_.view_home(); }

  /// Waits for the save before, calls `prepare`, and returns once the live state may change.
  /// Empty if the step is unfinished on any rank.
  std::optional<Path> save(Step step, bool is_periodic, const std::function<SaveJob()>& prepare);
  /// The same for a save to the fast tier, which waits only for the local one before it.
  void save_locally(const std::function<SaveJob()>& prepare);
  /// The first call, after each `release`, is a collective one. There must be a `local_dir`.
  LocalTier& local_tier();
  /// Collective: lets local saves go on from the live state, which is that of the local save
  /// `resumed`, if that is not empty.
  void begin_local_saves(std::string resumed = "");
  /// For a job that ends: gives a local save a moment to finish, as a rank that it needs may be
  /// dead.
  void end_local_saves();
  /// Collective: deletes the local saves, unless the home's newest checkpoint is unhealthy.
  void clear_local_saves();
  /// For the main rank: attaches metrics to the checkpoints of `step`, after the jobs before it.
  void add_metrics(Step step, Metrics metrics);
  /// For the main rank: whether `keep_best` would keep a checkpoint with these metrics.
  bool would_rank(const Metrics& metrics);
  /// Gets the snapshot's memory ready in the background, so that the first save need not.
  void warm_up(std::vector<CapturedItem> items);
  /// The live state now comes from elsewhere, so no step counts as saved any more.
  void start_over();

  /// Returns once the tensors that an overlapping save has deferred may change.
  void end_overlap();
  /// The same, if that takes no waiting. The save can then be published before the next update.
  void end_overlap_if_copied();
  /// Fails an overlapping save, because the optimizer has run without `end_overlap`.
  void spoil_overlap();

  /// On every rank: has the mirror, if there is one, catch up after the jobs before it.
  void update_mirror();
  /// Waits for that, within the time-out.
  void wait_for_mirror();
  void wait();
  /// The same, where the other ranks may be doing anything else.
  void wait_alone();
  [[nodiscard]] bool is_idle() { return background_.is_idle() && local_jobs_.is_idle(); }
  /// Waits, and gives up the lock and the snapshot memory until they are needed again.
  void release(bool waits_for_mirror = true);

  /// Whether a complete save of `step` is committed, or under way and not yet failed. The ranks
  /// hear of a failure at different moments, so their answers agree only after `wait`.
  [[nodiscard]] bool has_saved(Step step) const { return saved_step_ == step; }
  /// Whether that may ever have been true of `step`, on which the ranks always agree.
  [[nodiscard]] bool may_have_saved(Step step) const { return step <= highest_step_; }
  /// The longest that a save and its upload have taken. `guess` stands in for what is not timed.
  [[nodiscard]] double slowest_seconds(double guess) const;
  /// Throws the failure of the last save, if none has been committed since. Only after `wait`.
  void throw_unresolved();
  [[nodiscard]] bool is_resolved() const { return !unresolved_; }
  /// Whether `on_nan=stop` has met the last save. Only after `wait`.
  [[nodiscard]] bool has_diverged() const { return has_diverged_; }
  /// For a restore, which has replaced the state that diverged.
  void forget_divergence();
  /// Whether this is a forked copy of one that has threads and a lock, which it must not touch.
  [[nodiscard]] bool is_forked_copy() const { return repository_.is_forked_copy(); }

 private:
  /// Returns whether the checkpoint was committed.
  bool finish_in_background(PendingSave& save, HomeTarget& target) noexcept;
  void stop_if_unhealthy(const PendingSave& save);
  void take_snapshot(const std::shared_ptr<PendingSave>& save);
  void wait_for(Background& jobs);
  void note_saved(Step step);

  RunContext& run_;

  // A job under way has these to itself.
  Repository repository_{run_.settings, run_.environment, run_.reporter.inbox(), run_.interrupt};
  HistoryWriter history_{repository_, run_.settings, run_.reporter.inbox()};
  std::optional<StagingBuffer> buffer_;
  std::exception_ptr unresolved_;
  bool has_diverged_ = false;
  std::optional<LastSave> last_save_;

  Replicator replicator_{run_.settings, run_.environment, repository_, run_.ranks, run_.reporter};
  std::shared_ptr<PendingSave> overlapping_;
  std::optional<Step> last_overlapped_step_;
  std::stop_source warming_;
  std::atomic<Step> saved_step_ = -1;
  Step highest_step_ = -1;
  std::atomic<double> slowest_seconds_ = 0;
  std::atomic<bool> is_buffer_taken_ = false;  ///< By a save to the home.
  std::unique_ptr<LocalSaves> local_;
  bool has_local_series_ = false;
  // Last, so that their jobs end before the rest is destroyed.
  Background background_;
  Background local_jobs_;  ///< Local saves, and the warming of the buffer.
};

}  // namespace stepkeep
