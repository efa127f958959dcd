#pragma once

#include "base/clock.hpp"
#include "base/locked.hpp"
#include "store/checkpoint/complete.hpp"
#include "store/repository.hpp"

namespace stepkeep {

/// The checkpoints of the live `history` that a rollback to `target` sets aside, newest first.
/// Throws unless `target` is a healthy one of them.
History plan_rollback(const History& history, const Entry& target);

/// Adds one process's saves to a repository, on the main rank. It decides which run and generation
/// they belong to, and what must give way for them. One thread at a time may use it.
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

  // Where the saves go on from. Without any of these, that is the newest checkpoint.

  /// Step 0. Throws Error{already_exists} if the run has checkpoints and `on_existing` refuses.
  void start_afresh();
  /// Sets aside the unusable checkpoints ahead of `origin`. Throws Error{behind}, having changed
  /// nothing, if a usable one is ahead.
  void continue_from(Origin origin);
  /// Sets aside everything ahead of `origin`, which must be a healthy checkpoint of this run.
  void roll_back(const Origin& origin);
  /// Does what `plan_undo` says of the home. A mirror follows at the next start.
  void undo_rollback();

  /// The local saves that carry this run on, if any may. Each call above ends the series, unless it
  /// goes on from one of them.
  std::optional<LocalSeries> local_series();
  /// Returns the present series, or else a new one.
  LocalSeries begin_local_series();
  void end_local_series() { set_local_series(std::nullopt); }

  /// Gives the manifest its run and generation.
  void label(Manifest& manifest) const;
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

 private:
  struct Lineage {
    std::string run_id;
    std::int64_t generation = 0;
  };

  static Lineage newest_lineage(const Catalog& run);
  static Lineage new_lineage(const Catalog& run);
  void follow(Lineage lineage);
  void continue_from_elsewhere(const Entry& origin, const Catalog& run);
  void set_local_series(const std::optional<LocalSeries>& series);
  void note_newest_in_local_series();

  Repository& repository_;
  const Settings& settings_;
  Listener report_;
  std::optional<Lineage> lineage_;
  std::string uncommitted_id_;             ///< Of the last save, if its commit failed.
  Locked<std::optional<double>> to_beat_;  ///< The metric that a save must beat to rank.
};

}  // namespace stepkeep
