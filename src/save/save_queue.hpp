#pragma once

#include "base/background.hpp"
#include "base/interrupt.hpp"
#include "ranks/coordinator.hpp"
#include "save/overlap.hpp"

namespace stepkeep {

/// The two threads behind saves, and the snapshots' memory. It belongs to the trainer's thread.
///
/// While a job is on the home thread, the trainer's thread may use only those calls of the
/// Repository and the HistoryWriter that are safe from any thread. For the others it first calls
/// `wait`, which the caller can interrupt.
class SaveQueue {
 public:
  enum class Thread : std::uint8_t {
    home,   ///< Saves to `dir`, with their pruning, and metrics.
    local,  ///< Saves to `local_dir`, and the warming of the memory.
  };

  SaveQueue(const Settings& settings, Coordinator& ranks, const Interrupt& interrupt,
            Overlap& overlap, Stopwatch& stall)
      : settings_(settings),
        ranks_(ranks),
        interrupt_(interrupt),
        overlap_(overlap),
        stall_(stall) {}

  /// Runs `job`, which must not throw, after the thread's earlier ones.
  void post(Thread thread, std::function<void()> job);
  /// Copies the live state for a job that has been posted. Returns once that state may change.
  void take_snapshot(const std::shared_ptr<Snapshot>& snapshot);

  /// Lets go of the weights that finished saves have checked. A framework may need that to happen
  /// on the thread that lent them.
  void release_checked_weights() {
    if (!lent_.empty() && is_idle()) lent_.clear();
  }

  /// A job that is under way may be using it.
  StagingBuffer& memory() { return memory_ ? *memory_ : memory_.emplace(); }
  /// After `wait`: gets the memory ready in the background, so that the first save need not.
  void warm_up(std::vector<CapturedItem> items);

  void wait(Thread thread);
  void wait();
  /// Waits where the other ranks may be doing anything else.
  void wait_noncollective();
  [[nodiscard]] bool is_idle() { return home_.is_idle() && local_.is_idle(); }
  /// Whether the thread's jobs end within `patience`. Nothing interrupts this.
  bool wait_briefly(Thread thread, std::chrono::seconds patience);
  /// Waits for the thread's jobs. Nothing interrupts this.
  void drain(Thread thread) { jobs_of(thread).drain(); }
  /// Once both threads are drained, and any that their jobs have started: frees the memory.
  void release();
  /// Whether this is a forked copy of one that may have threads. Safe from any thread.
  [[nodiscard]] bool is_forked_copy() const { return owner_.is_in_child(); }

 private:
  Background& jobs_of(Thread thread) { return thread == Thread::home ? home_ : local_; }
  void stop_warming_and_end_overlap();

  const Settings& settings_;
  Coordinator& ranks_;
  const Interrupt& interrupt_;
  Overlap& overlap_;
  Stopwatch& stall_;
  std::optional<StagingBuffer> memory_;
  std::vector<std::shared_ptr<const LeftOutWeights>> lent_;
  std::stop_source warming_;
  ProcessMark owner_;
  Background home_;
  Background local_;
};

}  // namespace stepkeep
