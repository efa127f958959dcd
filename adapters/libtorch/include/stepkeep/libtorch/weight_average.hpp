#pragma once

#include <memory>
#include <optional>
#include <string>

#include "stepkeep/callback.hpp"
#include "stepkeep/libtorch/tensor.hpp"

namespace stepkeep::libtorch {

struct WeightAverageOptions {
  /// The share that the average keeps at each update. Empty gives every update the same weight.
  std::optional<double> decay = 0.999;
  Step every_steps = 1;
  Step first_step = 1;           ///< No earlier step counts.
  std::string name = "average";  ///< Of its item. Two in one list need different names.
};

/// Keeps a running average of a model's parameters, for a `CallbackList`. Its item has the model's
/// names, so `load_weights` with `from_item`, and `export_weights` with `module`, take it as they
/// do the model. Buffers and integers are copied, not averaged. Floats of fewer than 32 bits are
/// averaged in f32, in which small updates are not rounded away.
class WeightAverage final : public Callback {
 public:
  /// From `parameters_of(model)` and `buffers_of(model)`, on the devices where they will train.
  /// Throws Error{invalid_use} for an option out of range.
  WeightAverage(TensorSource parameters, TensorSource buffers, WeightAverageOptions options = {});
  WeightAverage(const WeightAverage&) = delete;
  WeightAverage& operator=(const WeightAverage&) = delete;

  /// How many steps have gone into the average.
  [[nodiscard]] std::int64_t updates() const;
  /// The averaged parameters, and then the buffers.
  [[nodiscard]] const NamedTensors& tensors() const;
  /// Calls `use` while the model has the average up to `step`, the one just made, as for an
  /// evaluation. The model then gets its own weights back, bit for bit, also if `use` throws. Call
  /// no hook meanwhile. With `mode=overlap`, call this before the step's `on_step_end`.
  void with_average(Step step, const std::function<void()>& use);

  Control on_step_end(Step step) override;
  NamedItem checkpoint_state() override;

 private:
  class Average;
  std::shared_ptr<Average> average_;
};

}  // namespace stepkeep::libtorch
