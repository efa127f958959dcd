#pragma once

#include "save/home_saver.hpp"
#include "save/local_saver.hpp"

namespace stepkeep {

/// The parts that save for one Checkpointer, wired to each other.
class Saves {
 public:
  Saves(const Settings& settings, const Environment& environment, Repository& repository,
        HistoryWriter& history, Coordinator& ranks, Reporter& reporter, const Interrupt& interrupt,
        SignalDelay& signal_delay)
      : stages_(settings, environment, ranks, signal_delay),
        replicator_(settings, environment, repository, ranks, reporter),
        record(reporter),
        overlap(stall),
        queue(settings, ranks, interrupt, overlap, stall),
        uploads(settings, replicator_, repository, history, queue, reporter, interrupt),
        home(settings, ranks, reporter, repository, history, stages_, queue, record, uploads,
             stall),
        local(settings, environment.disk, ranks, reporter, history, stages_, queue, record) {}
  Saves(const Saves&) = delete;
  Saves& operator=(const Saves&) = delete;
  ~Saves() {
    queue.drain(SaveQueue::Thread::local);
    queue.drain(SaveQueue::Thread::home);
  }

  /// After `queue.wait`: the live state now comes from elsewhere.
  void start_over() {
    record.forget_steps();
    local.start_over();
  }

  [[nodiscard]] bool has_met_changed_weights() const { return stages_.has_met_changed_weights(); }

  /// Ends all threads and frees the memory, until they are needed again. Nothing interrupts this.
  void release(bool waits_for_mirror) {
    local.end();
    queue.drain(SaveQueue::Thread::home);
    replicator_.stop(waits_for_mirror);
    queue.release();
    home.forget_last_plan();
  }

 private:
  SaveStages stages_;
  Replicator replicator_;

 public:
  Stopwatch stall;  ///< Runs while training waits for a save.
  SaveRecord record;
  Overlap overlap;
  SaveQueue queue;
  Uploads uploads;
  HomeSaver home;
  LocalSaver local;
};

}  // namespace stepkeep
