#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "environment.hpp"
#include "process_mark.hpp"
#include "ranks/team.hpp"
#include "run/flight.hpp"
#include "run/interrupt.hpp"
#include "transfer/background.hpp"

namespace stepkeep {

/// Runs one rank's saves. All after the snapshot happens in the background, one job at a time, and
/// failures there go to the Reporter.
class Saver {
 public:
  Saver(const Settings& settings, const Environment& environment, Team& team, Reporter& reporter,
        const Interrupt& interrupt);

  /// For the main rank, with no job under way.
  Keeper& keeper();
  /// On every rank: has the mirror, if there is one, catch up after the jobs before it.
  void update_mirror();
  /// Waits for that, within the time-out.
  void wait_for_mirror();
  /// The live state now comes from elsewhere, so no step counts as held any more.
  void start_over();

  /// Waits for the save before, calls `prepare`, and returns once the live state may change.
  /// Empty if the step is unfinished on any rank.
  std::optional<Path> save(const std::function<SaveJob()>& prepare);
  /// For the main rank: attaches metrics to the checkpoints of `step`, after the jobs before it.
  void add_metrics(Step step, Metrics metrics);
  /// For the main rank: whether `keep_best` would keep a checkpoint with these metrics.
  bool would_rank(const Metrics& metrics);
  /// Gets the snapshot's memory ready in the background, so that the first save need not.
  void warm_up(std::vector<CapturedItem> items);

  /// Returns once the tensors that an overlapping save has deferred may change.
  void end_overlap();
  /// The same, if that takes no waiting. The save can then be published before the next update.
  void end_overlap_if_copied();
  /// Fails an overlapping save, because the optimizer has run without `end_overlap`.
  void spoil_overlap();

  /// The caller can interrupt this, and every call that waits but `release`.
  void wait();
  /// The same, where the other ranks may be doing anything else.
  void wait_alone();
  [[nodiscard]] bool is_idle() { return background_.is_idle(); }
  /// The snapshot's memory, with no job under way.
  StagingBuffer& buffer();
  /// Waits, and gives up the lock and the snapshot memory until they are needed again.
  void release();

  /// Whether a complete save of `step` is committed, or under way and not yet failed. The ranks
  /// hear of a failure at different moments, so their answers agree only after `wait`.
  [[nodiscard]] bool holds(Step step) const { return held_step_ == step; }
  /// Whether `holds` has ever been true of `step`, on which the ranks always agree.
  [[nodiscard]] bool may_hold(Step step) const { return step <= highest_step_; }
  /// The longest that a save has taken, or 0.
  [[nodiscard]] double slowest_seconds() const { return slowest_seconds_; }
  /// The same of uploads. Only while training.
  [[nodiscard]] double slowest_upload_seconds() { return keeper_.mirror()->slowest_seconds(); }
  /// Throws the failure of the last save, if none has been committed since. Only after `wait`.
  void throw_unresolved();
  /// Whether this is a forked copy of a Saver that has threads and a lock, which it must not touch.
  [[nodiscard]] bool is_forked_copy() const { return owner_ && owner_->is_in_child(); }

 private:
  /// Returns whether the checkpoint was committed.
  bool land(Flight& flight) noexcept;
  void nudge_mirror() noexcept;
  void hold(Step step);

  const Settings& settings_;
  const Environment& environment_;
  Team& team_;
  Reporter& reporter_;
  const Interrupt& interrupt_;

  // A job under way has these to itself.
  Keeper keeper_;
  std::optional<StagingBuffer> buffer_;
  std::exception_ptr unresolved_;

  std::shared_ptr<Flight> overlapping_;
  std::optional<Step> last_overlapped_step_;
  std::stop_source warming_;
  std::optional<ProcessMark> owner_;
  std::atomic<Step> held_step_ = -1;
  Step highest_step_ = -1;
  std::atomic<double> slowest_seconds_ = 0;
  Background background_;  ///< Last, so that its jobs end before the rest is destroyed.
};

}  // namespace stepkeep
