#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "mirror/mirror.hpp"
#include "run/lineage.hpp"
#include "run/reporter.hpp"
#include "store/run_writer.hpp"
#include "transfer/checkpoint_writer.hpp"

namespace stepkeep {

/// Looks after the run folder and its mirror, on the main rank: admits a save, publishes it, and
/// prunes. One thread at a time may use it, except for `may_rank`.
class Keeper {
 public:
  /// A save that the folder has made room for.
  struct Admission {
    Entry entry;  ///< With its identity and lineage. If `landing` is `skip`, what stands in for it.
    Landing landing = Landing::add;
    Path staged{};
  };

  Keeper(const Settings& settings, const Environment& environment, Reporter& reporter, Team& team);

  /// The run folder, locked and up to date.
  RunWriter& folder();
  /// The same, and it knows what `seen_in_mirror` says.
  RunWriter& whole_run();
  [[nodiscard]] bool is_open() const { return folder_ != nullptr; }
  /// On any rank: gives up the lock and the mirror until they are needed again.
  void close();

  /// On any rank. Null without that setting.
  Mirror* mirror();
  /// What the mirror holds. The bucket is read once for each Mirror, and then only by its uploads.
  Catalog seen_in_mirror();
  /// Downloads, verifies and publishes a checkpoint of the mirror, and returns the local one.
  Entry fetch(const Entry& remote, const Progress& progress);
  /// The same for the run's best, with `keep_best`, so that `list` shows it on a new disk too.
  void fetch_best(const Progress& progress);
  /// Prunes what was spared because it was being uploaded.
  void prune_spared();

  /// Says which history the saves from now on belong to.
  void follow(Lineage lineage);
  [[nodiscard]] Lineage lineage() const { return lineage_.value_or(Lineage{}); }

  Admission admit(Manifest manifest);
  /// Commits what the ranks have written, and returns the manifest. If this throws, or the ranks
  /// fail, `abandon` must follow.
  Manifest publish(const Admission& admission, std::vector<Contribution> contributions);
  void abandon(const Admission& admission) noexcept;
  void update_pointer() { folder_->update_pointer(settings_.pointer); }
  /// Deletes what a published checkpoint has replaced, and what retention drops if `prunes`.
  void tidy_after(const Admission& admission, bool prunes);

  /// Attaches metrics to the checkpoints of `step`.
  void add_metrics(Step step, const Metrics& metrics, bool prunes);
  /// The same for another process's run. It prunes nothing, and holds the lock only meanwhile.
  void add_metrics_as_guest(Step step, const Metrics& metrics);
  /// Whether `keep_best` would keep a checkpoint with these metrics.
  bool would_rank(const Metrics& metrics);
  /// The same as of the last change to the folder, and so never too strict.
  bool may_rank(const Metrics& metrics);

 private:
  void stamp(Manifest& manifest);
  void prune(const std::string& spared);

  const Settings& settings_;
  const Environment& environment_;
  Disk disk_;
  Team& team_;
  Reporter& reporter_;
  Retention rules_;
  std::unique_ptr<RunWriter> folder_;
  std::unique_ptr<Mirror> mirror_;
  std::optional<Catalog> seen_before_close_;
  bool has_spared_ = false;
  std::optional<Lineage> lineage_;
  std::string uncommitted_id_;  ///< Of the last save, if its commit failed.
  std::mutex to_beat_mutex_;
  std::optional<double> to_beat_;
};

}  // namespace stepkeep
