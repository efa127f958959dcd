#pragma once

#include <atomic>

#include "base/signal_delay.hpp"
#include "io/environment.hpp"
#include "save/save_job.hpp"
#include "save/save_plan.hpp"
#include "save/snapshot.hpp"

namespace stepkeep {

struct Published {
  Path path;
  std::uint64_t bytes = 0;
  std::string unhealthy;  ///< Where the checkpoint holds NaN or infinity, or an empty string.
  double seconds = 0;
  double idle_seconds = 0;  ///< For so long an overlapping save has only waited for the trainer.
};

/// The stages that all saves share, in their order. Every rank takes each, and a failure on one is
/// thrown on all, at that stage or a later one. Safe from any thread.
class SaveStages {
 public:
  SaveStages(const Settings& settings, const Environment& environment, Coordinator& ranks,
             SignalDelay& signal_delay)
      : settings_(settings),
        environment_(environment),
        ranks_(ranks),
        signal_delay_(signal_delay) {}

  // On the trainer's thread.

  /// Asks the main rank for orders. In a periodic save, a rank that holds what it held in the
  /// `last` one presumes the same orders instead, and so waits for nobody.
  SavePlan plan(SaveJob& job, SaveTarget& target, std::optional<SavePlan> last);
  /// Runs the caller's writers, and lays out the files. A save that `streams` takes little of the
  /// `memory`, and stalls until it is written.
  [[nodiscard]] std::shared_ptr<Snapshot> prepare_snapshot(SaveJob job, const SavePlan& plan,
                                                           SaveTarget& target,
                                                           StagingBuffer& memory,
                                                           bool streams = false) const;

  // In the background.

  /// Replaces presumed orders by the real ones, which may say that the save must be retried.
  SavePlan confirm_presumed_orders(SavePlan plan, SaveTarget& target);
  /// Writes the snapshot as it arrives, and has the main rank publish all ranks' files. Returns
  /// nothing if some rank has called the save off, and then the plan says why.
  std::optional<Published> write_and_publish(SavePlan& plan, Snapshot& snapshot,
                                             SaveTarget& target);
  /// Whether a save has been called off because frozen weights had changed.
  [[nodiscard]] bool has_met_changed_weights() const { return has_met_changed_weights_; }
  /// For how long the save has been at work until now.
  [[nodiscard]] double busy_seconds(const SavePlan& plan, const Published& published) const {
    return environment_.now() - plan.began - published.idle_seconds;
  }

 private:
  [[nodiscard]] SavePlan request_for(SaveJob& job) const;
  SavePlan exchange_save_plan(SavePlan plan, SaveTarget& target, const std::exception_ptr& failure);
  /// On the main rank.
  std::vector<SaveOrders> give_orders(std::vector<SaveRequest> requests, SavePlan& plan,
                                      SaveTarget& target) const;
  /// Writes the variants that are not in the snapshot's pipeline, and adds them to `written`.
  void write_late_variants(const SavePlan& plan, Snapshot& snapshot, const Path& folder,
                           Contribution& written) const;
  /// Returns the seconds for which an overlapping save has waited.
  [[nodiscard]] double await_trainer(const Snapshot& snapshot) const;

  const Settings& settings_;
  const Environment& environment_;
  Coordinator& ranks_;
  SignalDelay& signal_delay_;
  std::atomic<bool> replicas_agree_ = false;  ///< A save has compared them.
  std::atomic<bool> has_met_changed_weights_ = false;
};

}  // namespace stepkeep
