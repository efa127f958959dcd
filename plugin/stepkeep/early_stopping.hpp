#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "stepkeep/callback.hpp"

namespace stepkeep {

struct EarlyStoppingOptions {
  /// The name of the metric to watch. Evaluations that lack it are not counted.
  std::string metric{};
  /// Which end is best. Needed unless the metric's name has "loss" in it.
  std::optional<BestMode> mode{};
  /// Stops after this many evaluations in a row without an improvement.
  std::int64_t patience = 3;
  /// An improvement must beat the best value by more than this. NaN is never an improvement.
  double min_delta = 0;
  /// The name under which its state is saved. Two in one list need different names.
  std::string name = "early_stopping";
};

/// Stops training when a metric no longer improves.
///
///     stepkeep::EarlyStopping early_stopping({.metric = "val_loss", .patience = 5});
///     callbacks.add(checkpoints);
///     callbacks.add(early_stopping);
///
/// It answers "stop" only once the evaluated step has had its `on_step_end`, so that the step can
/// be saved. Its counts resume exactly, whether a step's metrics come just before its save or just
/// after it. `metric` and `mode` are part of the contract.
///
/// If you resume a run that it has stopped, it answers "stop" again at the first `poll` or
/// `on_step_end`. To train on, raise `patience`.
class EarlyStopping final : public Callback {
 public:
  /// Throws Error{invalid_use} for an option that is missing or out of range.
  explicit EarlyStopping(EarlyStoppingOptions options);
  EarlyStopping(const EarlyStopping&) = delete;
  EarlyStopping& operator=(const EarlyStopping&) = delete;

  /// The best value so far. Empty until the metric has had a value other than NaN.
  [[nodiscard]] std::optional<double> best() const;

  Control on_step_end(Step step) override;
  Control on_evaluation(Step step, const Metrics& metrics) override;
  Control on_epoch_end() override { return poll(); }
  Control poll() override;
  NamedItem checkpoint_state() override;
  void on_restore(const Start& start) override;

 private:
  class Record;
  std::shared_ptr<Record> record_;
  Step ended_step_ = 0;
};

}  // namespace stepkeep
