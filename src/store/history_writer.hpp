#pragma once

#include "base/clock.hpp"
#include "base/locked.hpp"
#include "store/checkpoint/complete.hpp"
#include "store/repository.hpp"

namespace stepkeep {

/// The checkpoints of the live `history` that a rollback to `target` sets aside, newest first.
/// Throws unless `target` is a healthy one of them.
History plan_rollback(const History& history, const Entry& target);

/// Adds one process's saves to a repository, on the main rank. It decides what each continues,
/// and what must give way for it. Each change takes the run, once its own checks have passed. One
/// thread at a time may use it.
class HistoryWriter {
 public:
  /// A save for which the run folder has made room.
  struct StagedSave {
    Entry entry;  ///< If `mode` is `skip`, the checkpoint that stands in for the save.
    PublishMode mode = PublishMode::add;
    Path folder{};
    double began = steady_seconds();
  };

  HistoryWriter(Repository& repository, const Settings& settings, Listener report)
      : repository_(repository), settings_(settings), report_(std::move(report)) {}

  /// Throws Error{already_exists} if something else has a name that a later save will need.
  void require_free_names();

  /// Throws Error{already_exists} if the run has checkpoints and `on_existing` refuses.
  void require_fresh_start_allowed(const Catalog& run) const;
  /// Throws Error{behind} if a usable checkpoint is ahead of `origin`. Returns that with the reason
  /// why each of the others is not.
  Origin require_nothing_ahead(Origin origin, const RunView& run) const;

  // Where the saves go on from. Without any of these, that is the newest checkpoint.

  /// Step 0.
  void start_afresh();
  /// Sets aside the unusable checkpoints ahead of `origin`.
  void continue_from(Origin origin);
  /// Sets aside everything ahead of `origin`, which must be a healthy checkpoint of this run.
  void roll_back(const Origin& origin);
  /// Does what `plan_undo` says of the home. A mirror follows at the next start.
  void undo_rollback();

  /// Records that this job's local saves carry the run on, and so does the one that it has
  /// `resumed`, if any.
  LocalSaves begin_local_saves(std::string resumed);
  void end_local_saves() { set_local_saves(std::nullopt); }

  /// Gives the manifest its run, generation and lineage. Safe from any thread.
  void label(Manifest& manifest) const;
  /// Throws Error{locked} if the job is known to have lost the run. Safe from any thread.
  void require_no_loss() const { repository_.require_no_loss(); }
  StagedSave stage(Manifest manifest);
  /// Commits what the ranks have written, and returns the manifest. If this throws, the folder must
  /// be abandoned. Training has waited for `waited_seconds` since the last call.
  Manifest publish(const StagedSave& save, std::vector<Contribution> contributions,
                   SliceIndexes& indexes, double waited_seconds);
  /// Deletes what a published save has replaced, and prunes.
  void clean_up_after(const StagedSave& save);
  void prune(const std::string& spared_id = "");

  /// Attaches metrics to the checkpoints of `step`.
  void add_metrics(Step step, const Metrics& metrics);
  /// Whether the run that the saves go on from has a checkpoint of `step`.
  bool has_step(Step step);
  /// Whether `keep_best` would keep a checkpoint with these metrics.
  bool would_rank(const Metrics& metrics);
  /// A quick test that never says no where `would_rank` says yes. Safe from any thread.
  bool may_rank(const Metrics& metrics);
  /// As `is_irreplaceable`, and as quick as `may_rank`. Safe from any thread.
  bool may_be_irreplaceable(const Manifest& save);

 private:
  /// Where folders cannot be renamed, a step that is saved again has set its first save aside.
  void remove_first_save_of(const std::string& name);
  void warn_of_damaged_originals(const std::vector<Contribution>& contributions);
  /// Where the next save stands.
  struct Head {
    std::string run_id;
    std::int64_t generation = 0;
    Lineage lineage;
  };

  /// The start of a new branch, after the checkpoints of `run_id`.
  [[nodiscard]] Head head_in(const Catalog& run, const std::string& run_id) const;
  [[nodiscard]] Head newest_head(const Catalog& run) const;
  [[nodiscard]] Head head_of_new_run(const Catalog& run) const;
  void go_to(Head head);
  [[nodiscard]] std::string run_id() const;
  /// Labels the manifest, and decides what becomes of a checkpoint that has its name.
  PublishMode place(Manifest& manifest);
  void set_local_saves(const std::optional<LocalSaves>& local);
  /// The record of this job's local saves, as the home is now.
  [[nodiscard]] LocalSaves local_saves_now(std::string resumed) const;

  Repository& repository_;
  const Settings& settings_;
  Listener report_;
  Locked<std::optional<Head>> head_;
  std::string uncommitted_id_;             ///< Of the last save, if its commit failed.
  Locked<std::optional<double>> to_beat_;  ///< The metric that a save must beat to rank.
};

}  // namespace stepkeep
