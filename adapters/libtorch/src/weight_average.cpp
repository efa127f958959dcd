#include "stepkeep/libtorch/weight_average.hpp"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>

#include <boost/json/value_to.hpp>

#include "refuse.hpp"

namespace stepkeep::libtorch {

class WeightAverage::Average final : public Stateful {
 public:
  Average(TensorSource parameters, TensorSource buffers, WeightAverageOptions given)
      : options(std::move(given)),
        parameters_(std::move(parameters)),
        buffers_(std::move(buffers)) {
    std::map<const void*, at::Tensor> copies;  // Tied tensors stay tied, and are updated once.
    for (const auto& [name, tensor, role] : live()) {
      auto& copy = copies[tensor.unsafeGetTensorImpl()];
      is_alias_.push_back(copy.defined());
      const bool is_narrow = is_averaged(tensor, role) && tensor.element_size() < 4;
      if (!copy.defined())
        copy = tensor.detach().to(is_narrow ? at::kFloat : tensor.scalar_type(), false, true);
      tensors.emplace_back(name, copy);
    }
  }

  struct Source {
    std::string name;
    at::Tensor tensor;
    Role role;
  };

  WeightAverageOptions options;
  NamedTensors tensors;
  std::int64_t updates = 0;

  /// The model's tensors, in the order of `tensors`.
  [[nodiscard]] std::vector<Source> live() const {
    std::vector<Source> all;
    for (const auto& [name, tensor] : parameters_()) {
      if (!tensor.defined()) continue;
      all.push_back(
          {name, tensor, tensor.requires_grad() ? Role::parameter : Role::frozen_parameter});
    }
    for (const auto& [name, tensor] : buffers_ ? buffers_() : NamedTensors()) {
      if (tensor.defined()) all.push_back({name, tensor, Role::buffer});
    }
    return all;
  }

  [[nodiscard]] std::vector<Source> matching_live() const {
    auto all = live();
    if (!std::ranges::equal(all, tensors, {}, &Source::name, &NamedTensors::value_type::first)) {
      refuse(ErrorCode::invalid_use,
             "the model has gained or lost tensors since its WeightAverage was made; make it ",
             "once the model is complete");
    }
    return all;
  }

  /// A loop may report a step several times, or leave some out.
  void reach(Step step) {
    const auto before = std::exchange(step_, step);
    if (step < options.first_step || step / options.every_steps <= before / options.every_steps)
      return;
    const at::NoGradGuard no_grad;
    const auto weight = 1 - options.decay.value_or(1 - 1 / static_cast<double>(updates + 1));
    const auto sources = matching_live();
    for (std::size_t i = 0; i < sources.size(); ++i) {
      const auto& [name, tensor, role] = sources[i];
      const auto& average = tensors[i].second;
      if (is_alias_[i]) continue;
      if (updates > 0 && is_averaged(tensor, role)) {
        average.lerp_(tensor.to(average.options()), weight);
      } else {
        average.copy_(tensor);
      }
    }
    ++updates;
  }

  State capture() override {
    State state{.value = {{"updates", updates}, {"step", step_}}};
    const auto sources = matching_live();
    for (std::size_t i = 0; i < sources.size(); ++i) {
      // Until it has begun, the average is the live weights, as in `with_average`.
      if (updates == 0) tensors[i].second.copy_(sources[i].tensor.detach());
      state.tensors.push_back(view(tensors[i].first, tensors[i].second, sources[i].role));
    }
    return state;
  }

  Json contract() override {
    return {{"decay", options.decay ? Json(*options.decay) : Json()},
            {"every_steps", options.every_steps},
            {"first_step", options.first_step}};
  }

  RestorePlan check(const State& saved) override {
    static_cast<void>(counts_in(saved));
    return Stateful::check(saved);
  }

  void apply(const State& saved) override { std::tie(updates, step_) = counts_in(saved); }

 private:
  static bool is_averaged(const at::Tensor& tensor, Role role) {
    return role != Role::buffer && (tensor.is_floating_point() || tensor.is_complex());
  }

  /// `load_weights` has no value. What it loads counts as one update, and so is not overwritten.
  [[nodiscard]] std::pair<std::int64_t, Step> counts_in(const State& saved) const {
    if (saved.value.is_null()) return {std::max<std::int64_t>(updates, 1), step_};
    return {boost::json::value_to<std::int64_t>(saved.value.at("updates")),
            boost::json::value_to<Step>(saved.value.at("step"))};
  }

  TensorSource parameters_;
  TensorSource buffers_;
  std::vector<bool> is_alias_;
  Step step_ = 0;  ///< The last that was reported.
};

WeightAverage::WeightAverage(TensorSource parameters, TensorSource buffers,
                             WeightAverageOptions options) {
  const auto decay = options.decay.value_or(0);
  const bool is_in_range = decay >= 0 && decay < 1 && options.every_steps >= 1;
  if (!parameters || !is_in_range) {
    refuse(ErrorCode::invalid_use, "a weight average needs parameters, a decay from 0 to below 1, ",
           "and every_steps of at least 1");
  }
  average_ =
      std::make_shared<Average>(std::move(parameters), std::move(buffers), std::move(options));
}

std::int64_t WeightAverage::updates() const { return average_->updates; }

const NamedTensors& WeightAverage::tensors() const { return average_->tensors; }

void WeightAverage::with_average(Step step, const std::function<void()>& use) {
  average_->reach(step);
  const auto sources =
      average_->updates > 0 ? average_->matching_live() : std::vector<Average::Source>();
  std::vector<at::Tensor> own;
  own.reserve(sources.size());
  for (const auto& source : sources) own.push_back(source.tensor.detach().clone());
  const auto put_back = c10::make_scope_exit([&] {
    for (std::size_t i = 0; i < own.size(); ++i) sources[i].tensor.detach().copy_(own[i]);
  });
  for (std::size_t i = 0; i < own.size(); ++i)
    sources[i].tensor.detach().copy_(tensors()[i].second);
  use();
}

Control WeightAverage::on_step_end(Step step) {
  average_->reach(step);
  return {};
}

NamedItem WeightAverage::checkpoint_state() { return {average_->options.name, average_}; }

}  // namespace stepkeep::libtorch
