#pragma once

#include "policy/metric_watch.hpp"
#include "run/step_saver.hpp"

namespace stepkeep {

/// Attaches metrics to their checkpoints. The best weights are kept whether their metric comes
/// before their save, after it, or without it. It belongs to the trainer's thread.
class Evaluations {
 public:
  Evaluations(const Settings& settings, Repository& repository, HistoryWriter& history,
              Coordinator& ranks, Reporter& reporter, LoopState& state, Saves& saves,
              StepSaver& saver)
      : settings_(settings),
        repository_(repository),
        history_(history),
        ranks_(ranks),
        reporter_(reporter),
        state_(state),
        saves_(saves),
        saver_(saver) {}

  /// For `on_evaluation`. It may make a save due.
  void add(Step step, const Metrics& metrics);
  /// Acts on the metrics that have come before the current step's end, if any.
  void take_early_metrics();

  /// For the main rank, which has locked the run: notes which metrics its checkpoints have.
  void note_saved_metrics();
  /// Warns once `best_metric` has been missing for so many saves that it matters.
  void count_save();
  void warn_of_missing_metric();

 private:
  /// For a Checkpointer that only evaluates. Returns whether the run has a checkpoint of `step`.
  bool record_for_saved_step(Step step, const Metrics& metrics);
  void take_metrics(Step step, const Metrics& metrics);
  /// For the main rank: whether the live weights have earned a save. If not, the step's
  /// checkpoints get the metrics.
  bool rank_or_attach(Step step, const Metrics& metrics);
  [[nodiscard]] bool would_rank(const Metrics& metrics);
  void attach(Step step, const Metrics& metrics);

  const Settings& settings_;
  Repository& repository_;
  HistoryWriter& history_;
  Coordinator& ranks_;
  Reporter& reporter_;
  LoopState& state_;
  Saves& saves_;
  StepSaver& saver_;
  MetricWatch metric_watch_{settings_};
};

}  // namespace stepkeep
