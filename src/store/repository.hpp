#pragma once

#include "base/interrupt.hpp"
#include "base/locked.hpp"
#include "base/process_mark.hpp"
#include "policy/sharing.hpp"
#include "store/bucket/bucket_tier.hpp"
#include "store/home_tier.hpp"
#include "store/run_view.hpp"

namespace stepkeep {

/// One run's history over its tiers: its home, and the mirror if there is one.
///
/// One thread at a time may use it. Beside that one, another may use the calls for copying.
class Repository {
 public:
  /// Touches no tier. `settings` and `interrupt` must outlive it. See `Ownership` for `on_loss`.
  Repository(
      const Settings& settings, const Environment& environment, Listener report,
      const Interrupt& interrupt, std::function<void()> on_loss = [] {});

  /// The home alone, as it is now. Safe from any thread.
  [[nodiscard]] RunView view_home();
  /// All tiers. The mirror is listed afresh, unless that has been done under the present lock. If
  /// it cannot be, an earlier listing serves, with a warning.
  RunView view();
  /// Lists the mirror. Throws if it cannot be reached, or holds another run than the folder does.
  void list_mirror();
  /// Locks the home, and makes room for a copy of a checkpoint that lies elsewhere.
  HomeTier::Staged stage_copy_of(const Entry& entry);
  /// Returns the copy.
  Entry publish_copy(const HomeTier::Staged& staged, const Entry& entry);

  /// The home, locked and up to date. That harms no live job.
  HomeTier& lock(HomeTier::Purpose purpose = HomeTier::Purpose::write);
  /// Locks the home until the end of a scope, for a process that must not keep a trainer out
  /// afterwards.
  [[nodiscard]] OnExit<std::function<void()>> lock_briefly();
  /// As `lock`, and the home follows the run's line, wherever the mirror has taken that.
  RunView lock_and_view();
  /// Has the locked home adopt the rollbacks of `run`, a `merge` of it with another tier, and set
  /// aside what is off the line there.
  void follow(const Catalog& run);
  /// For a job whose checks have passed: makes it the owner of every tier, until `unlock`. What an
  /// earlier job had begun can then no longer be committed.
  void take_run(HomeTier::Purpose purpose = HomeTier::Purpose::write);
  /// As `take_run`, for a save outside training. It leaves the mirror to the uploads, and does not
  /// take back what another job has taken from this one.
  void take_home();
  /// This job's number, or 0 unless it owns the run. Safe from any thread.
  [[nodiscard]] std::int64_t job() const { return job_; }
  /// Throws Error{locked} if this job is known to have lost the run. Safe from any thread.
  void require_no_loss() const { ownership_.require_no_loss(); }
  void unlock();
  /// Whether this is a forked copy of one that may hold a lock or connections. Safe from any
  /// thread.
  [[nodiscard]] bool is_forked_copy() const { return process_.is_in_child(); }
  [[nodiscard]] Disk disk() const { return environment_.disk; }
  [[nodiscard]] std::string timestamp() const { return environment_.timestamp(); }
  [[nodiscard]] const Path& dir() const { return settings_.dir; }
  /// The home, which may not be locked.
  HomeTier& home() { return *home_; }

  /// Sets aside, in every tier, the checkpoints for which `reason_for` has a reason.
  void set_aside(const std::function<std::string(const Entry&)>& reason_for);
  /// Makes the file `pointer` name the latest checkpoint.
  void update_pointer(const std::string& pointer);

  /// Those of one tier's `history` that retention drops, or a later save has replaced.
  [[nodiscard]] History expendable(const History& history) const;
  /// How one tier's checkpoints would shed their training state, once it is pruned. If the tier
  /// has a `mirror`, only those shed that are older than a whole checkpoint there.
  std::vector<Shedding> plan_shedding(const Catalog& tier, Disk files, const Catalog* mirror);
  /// Sheds as planned.
  void shed_in_home(const std::vector<Shedding>& plans);
  /// Where a save that is staged in the home may find its unchanged files.
  [[nodiscard]] Originals originals_for(const Entry& save) const;
  /// Sees to it that the two newest whole checkpoints that the home keeps share no file.
  void separate_newest();
  /// Deletes the home's expendable checkpoints, and sheds. It spares `spared_id`, and those that
  /// are protected.
  void prune_home(const std::string& spared_id = "");
  /// Pruning waits while an older checkpoint may be needed: for a load, or after a failed save.
  void pause_pruning(bool paused) { pruning_.lock()->is_paused = paused; }

  // For copying.

  /// Null without the setting `mirror`.
  BucketTier* mirror() { return mirror_.get(); }
  /// What the mirror holds, once it is ready to be written. The owner of the home takes it.
  Catalog prepare_mirror();
  /// Deletes the mirror's expendable checkpoints, and sheds those that the `folder` does not hold
  /// whole, as a rollback may yet go to one of these.
  void prune_mirror(const History& folder);
  enum class Use : std::uint8_t { uploading, exporting };
  /// Keeps a checkpoint from being pruned or shed. An empty id ends that.
  void protect(Use use, const std::string& id) { pruning_.lock()->protected_ids[use] = id; }
  /// Whether, since the last call, pruning has left work because of an upload or an export.
  bool consume_prune_deferred() { return std::exchange(pruning_.lock()->is_deferred, false); }

 private:
  struct Pruning {
    bool is_paused = false;
    std::map<Use, std::string> protected_ids;
    bool is_deferred = false;
    std::set<Path> too_damaged_to_shed;

    [[nodiscard]] bool protects(const Entry& entry) const;
  };
  enum class Listing : std::uint8_t { never, earlier, under_this_lock };

  void read_mirror(bool allows_earlier_attempt);
  void list_mirror_once();
  void take_home(std::int64_t last_job, HomeTier::Purpose purpose);
  void take_mirror();
  void require_home_not_behind();
  Fence fence_for(const Path& address);
  Catalog known_mirror() { return mirror_ ? mirror_->catalog() : Catalog(); }
  void follow_mirror();
  History to_delete_now(const History& history);
  [[nodiscard]] std::vector<const Entry*> dropped_from(const History& history) const;
  void report_shed(const Shedding& plan);

  const Settings& settings_;
  Listener report_;
  const Interrupt& interrupt_;
  Environment environment_;
  std::unique_ptr<HomeTier> home_;
  std::unique_ptr<BucketTier> mirror_;
  Ownership ownership_;  ///< After the tiers, which its thread uses.
  std::atomic<std::int64_t> job_ = 0;
  std::mutex taking_mirror_;
  std::atomic<bool> owns_mirror_ = false;
  ProcessMark process_;                            ///< From the first use of a tier until `unlock`.
  std::atomic<Listing> listing_ = Listing::never;  ///< Of the mirror.
  Locked<Pruning> pruning_;
};

/// Why a resume cannot use `entry`, or an empty string. It verifies one in the run folder.
std::string why_unusable(Disk disk, const Entry& entry, const Needs& needs,
                         const Settings& settings);

}  // namespace stepkeep
