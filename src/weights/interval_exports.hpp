#pragma once

#include "base/reporter.hpp"
#include "io/environment.hpp"
#include "policy/history.hpp"

namespace stepkeep {

/// Makes the exports of `export_every_steps`, each from a checkpoint that has just been committed.
/// It is for the main rank's home thread.
class IntervalExports {
 public:
  IntervalExports(const Settings& settings, const Environment& environment, Reporter& reporter)
      : settings_(settings), environment_(environment), reporter_(reporter) {}

  /// Training begins at `step`. Makes the export of the run's newest checkpoint, if a crash has
  /// come between the two.
  void training_began(Step step, const History& history) noexcept;
  /// Exports the newest checkpoint, if it is the first with weights since a multiple.
  void committed(const History& history) noexcept;

 private:
  void make(const Entry& entry) noexcept;

  const Settings& settings_;
  const Environment& environment_;
  Reporter& reporter_;
  Step last_step_ = 0;  ///< No export is due up to this one.
};

}  // namespace stepkeep
