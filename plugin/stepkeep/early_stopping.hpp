#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "stepkeep/callback.hpp"

namespace stepkeep {

struct EarlyStoppingOptions {
  std::string metric{};  ///< Evaluations without it do not count.
  BestMode mode = BestMode::min;
  std::int64_t patience = 3;  ///< Stops at this many evaluations in a row without improvement.
  double min_delta = 0;       ///< An improvement must be larger than this. NaN never is one.
  std::string name = "early_stopping";  ///< Of its item. Two in one list need different names.
};

/// Stops training when a metric no longer improves. Its answer waits for the end of the evaluated
/// step, so that the step can be saved. A run that has stopped answers "stop" again when it is
/// resumed, from the first `poll` on, unless it is given more patience.
class EarlyStopping final : public Callback {
 public:
  /// Throws Error{invalid_use} for an option out of range.
  explicit EarlyStopping(EarlyStoppingOptions options);
  EarlyStopping(const EarlyStopping&) = delete;
  EarlyStopping& operator=(const EarlyStopping&) = delete;

  /// Empty until the metric has been a number.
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
