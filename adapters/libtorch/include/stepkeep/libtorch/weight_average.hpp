#pragma once

#include <memory>
#include <optional>
#include <string>

#include "stepkeep/callback.hpp"
#include "stepkeep/libtorch/tensor.hpp"

namespace stepkeep::libtorch {

/// `decay`, `every_steps` and `first_step` are part of the contract.
struct WeightAverageOptions {
  /// Each update sets `average = decay * average + (1 - decay) * weight`. With `.decay = {}` it is
  /// the plain mean of all updates.
  std::optional<double> decay = 0.999;
  /// Updates the average at each multiple of this step.
  Step every_steps = 1;
  /// Earlier steps are left out of the average.
  Step first_step = 1;
  /// The name under which the average is saved. Two in one list need different names.
  std::string name = "average";
};

/// Keeps a moving average (EMA) of a model's parameters. Add it to a `CallbackList`.
///
///     WeightAverage average(parameters_of(model), buffers_of(model), {.decay = 0.999});
///     callbacks.add(average);
///     average.with_average(step, [&] { val_loss = validate(model); });
///     checkpoints.export_weights({.module = "average"});
///
/// Buffers and integers are copied, not averaged. Floats of fewer than 32 bits are averaged in f32,
/// so that small updates are not rounded away. The average is saved under the model's tensor names,
/// so this loads it into the model, where `convert` is needed only for such narrow floats:
///
///     checkpoints.load_weights("latest", {.from_item = "average", .convert = true});
class WeightAverage final : public Callback {
 public:
  /// Takes `parameters_of(model)` and `buffers_of(model)`. Move the model to its device first.
  /// Throws Error{invalid_use} for an option out of range.
  WeightAverage(TensorSource parameters, TensorSource buffers, WeightAverageOptions options = {});
  WeightAverage(const WeightAverage&) = delete;
  WeightAverage& operator=(const WeightAverage&) = delete;

  /// How many steps have gone into the average.
  [[nodiscard]] std::int64_t updates() const;
  /// The averaged parameters, and then the buffers.
  [[nodiscard]] const NamedTensors& tensors() const;
  /// Puts the average into the model, calls `use`, and gives the model its own weights back, bit
  /// for bit, also if `use` throws. `step` is the update just made, and is included in the average.
  /// `use` must call no hook. With `mode=overlap`, call this before the step's `on_step_end`.
  void with_average(Step step, const std::function<void()>& use);

  Control on_step_end(Step step) override;
  NamedItem checkpoint_state() override;

 private:
  class Average;
  std::shared_ptr<Average> average_;
};

}  // namespace stepkeep::libtorch
