#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "environment.hpp"
#include "process_mark.hpp"
#include "run/interrupt.hpp"
#include "run/lineage.hpp"
#include "run/reporter.hpp"
#include "stepkeep/checkpointer.hpp"
#include "store/run_writer.hpp"
#include "transfer/background.hpp"
#include "transfer/checkpoint_writer.hpp"

namespace stepkeep {

struct SaveJob {
  Manifest manifest;  ///< Without its identity, lineage, items and files.
  std::vector<CapturedItem> items;
  FileWriter write_extra_files;
  bool prune = true;
  bool overlap = false;  ///< The deferred tensors stay unchanged until `end_overlap`.
};

/// Carries out saves: snapshot, write, publish, pointer, report, prune. All but the snapshot runs
/// in the background, one job at a time, and failures there go to the Reporter.
class Saver {
 public:
  Saver(const Settings& settings, const Environment& environment, Reporter& reporter,
        const Interrupt& interrupt);

  /// The run folder, locked, with no job under way.
  RunWriter& folder();
  /// Says which history the saves from now on belong to. No step counts as held any more.
  void follow(Lineage lineage);

  /// Only after `wait`.
  [[nodiscard]] Lineage lineage() const { return lineage_.value_or(Lineage{}); }

  /// Waits for the save before, and returns once the live state may change.
  Path save(SaveJob job);
  /// Attaches metrics to the checkpoints of `step`, after the jobs before it.
  void add_metrics(Step step, Metrics metrics);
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
  [[nodiscard]] bool is_idle() { return background_.is_idle(); }
  /// The snapshot's memory, with no job under way.
  StagingBuffer& buffer();
  /// Waits, and gives up the lock and the snapshot memory until they are needed again.
  void release();

  /// Whether a complete save of `step` is committed, or under way and not yet failed.
  [[nodiscard]] bool holds(Step step) const { return held_step_ == step; }
  /// Whether `keep_best` would keep a checkpoint with these metrics.
  bool would_rank(const Metrics& metrics);
  /// The longest that a save has taken, or 0.
  [[nodiscard]] double slowest_seconds() const { return slowest_seconds_; }
  /// Throws the failure of the last save, if none has been committed since. Only after `wait`.
  void throw_unresolved();
  /// Whether this is a forked copy of a Saver that has threads and a lock, which it must not touch.
  [[nodiscard]] bool is_forked_copy() const { return owner_ && owner_->is_in_child(); }

 private:
  struct Flight;

  void stamp(Manifest& manifest);
  Path stand_in(const Entry& existing, const SaveJob& job);
  /// Returns whether the checkpoint was committed.
  bool finish(Flight& flight) noexcept;
  void commit(Flight& flight, Event& committed);
  void prune(const std::string& spared);
  template <class Work>
  bool attempt(Step step, const Path& path, const Work& work) noexcept;

  const Settings& settings_;
  const Environment& environment_;
  Reporter& reporter_;
  const Interrupt& interrupt_;
  Retention rules_;

  // A job under way has these to itself.
  std::unique_ptr<RunWriter> folder_;
  std::optional<StagingBuffer> buffer_;
  std::optional<Lineage> lineage_;
  std::optional<std::string> uncommitted_id_;  ///< Of the last save, if its commit failed.
  std::exception_ptr unresolved_;

  std::shared_ptr<Flight> overlapping_;
  std::stop_source warming_;
  std::optional<ProcessMark> owner_;
  std::atomic<Step> held_step_ = -1;
  std::atomic<double> slowest_seconds_ = 0;
  std::mutex to_beat_mutex_;
  std::optional<double> to_beat_;  ///< As of the last job, so never too strict.
  Background background_;          ///< Last, so that its jobs end before the rest is destroyed.
};

}  // namespace stepkeep
