#pragma once

#include "save/replicator.hpp"
#include "save/save_queue.hpp"
#include "store/history_writer.hpp"

namespace stepkeep {

/// Fits the Replicator's passes in between the saves. Without a mirror there are none.
class Uploads {
 public:
  Uploads(const Settings& settings, Replicator& replicator, Repository& repository,
          HistoryWriter& history, SaveQueue& queue, Reporter& reporter, const Interrupt& interrupt)
      : settings_(settings),
        replicator_(replicator),
        repository_(repository),
        history_(history),
        queue_(queue),
        reporter_(reporter),
        interrupt_(interrupt) {}

  /// On every rank: has the mirror catch up after the jobs in the queue.
  void request();
  /// For a job in the queue, on every rank: has the mirror catch up now.
  void begin() noexcept;
  /// Waits for the saves and exports, and then for the mirror, within the time-out.
  void wait();
  /// After `wait`, on the main rank: throws unless a job on an empty disk would resume where this
  /// one has ended.
  void require_final_step();
  /// The longest that an upload has taken. `guess` stands in until one is timed.
  [[nodiscard]] double slowest_seconds(double guess) const;

 private:
  const Settings& settings_;
  Replicator& replicator_;
  Repository& repository_;
  HistoryWriter& history_;
  SaveQueue& queue_;
  Reporter& reporter_;
  const Interrupt& interrupt_;
};

}  // namespace stepkeep
