#include "stepkeep/libtorch/generators.hpp"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <mutex>

#include "refuse.hpp"
#include "stepkeep/libtorch/tensor.hpp"

namespace stepkeep::libtorch {
namespace {

using NamedGenerators = std::map<std::string, at::Generator>;

at::Tensor state_of(at::Generator& generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

/// Throws unless `generator` would take `state`. Only a clone is changed.
void try_state(const std::string& name, at::Generator& generator, const at::Tensor& state) {
  try {
    const std::scoped_lock lock(generator.mutex());
    generator.clone().set_state(state);
  } catch (const c10::Error& error) {
    refuse(ErrorCode::state_mismatch, "the generator '", name, "' rejects its saved state (",
           error.what_without_backtrace(), "); skip this item to go on with other random numbers");
  }
}

class Generators : public Stateful {
 public:
  explicit Generators(NamedGenerators generators) : generators_(std::move(generators)) {
    for (const auto& [name, generator] : generators_) {
      if (generator.defined()) continue;
      refuse(ErrorCode::invalid_use, "the generator '", name, "' is undefined; create it first");
    }
  }

  State capture() override {
    State state;
    for (auto& [name, generator] : generators_) {
      state.tensors.push_back(view(name, state_of(generator)));
    }
    return state;
  }

  Sharing sharing() override { return Sharing::per_rank; }

  RestorePlan check(const State& saved) override {
    RestorePlan plan;
    for (auto& [name, generator] : generators_) {
      const auto& state = states_[name] = state_of(generator);
      const auto& target = plan.targets.emplace_back(view(name, state));
      const auto found = std::ranges::find(saved.tensors, name, &Tensor::name);
      // The core reports a state that is missing or of another size.
      if (found == saved.tensors.end() || found->bytes() != target.bytes()) continue;
      found->read(0, {static_cast<std::byte*>(target.data), target.bytes()});
      try_state(name, generator, state);
    }
    return plan;
  }

  void apply(const State& /*saved*/) override {
    for (auto& [name, generator] : generators_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(states_.at(name));
    }
  }

 protected:
  [[nodiscard]] std::size_t count() const { return generators_.size(); }

 private:
  NamedGenerators generators_;
  std::map<std::string, at::Tensor> states_;
};

NamedGenerators default_generators() {
  NamedGenerators generators = {{"cpu", at::globalContext().defaultGenerator(at::kCPU)}};
  const auto type = at::getAccelerator();
  if (!type || !c10::impl::hasDeviceGuardImpl(*type)) return generators;
  const auto devices = c10::impl::VirtualGuardImpl(*type).deviceCount();
  for (c10::DeviceIndex index = 0; index < devices; ++index) {
    const at::Device device(*type, index);
    generators.emplace(device.str(), at::globalContext().defaultGenerator(device));
  }
  return generators;
}

class DefaultGenerators final : public Generators {
 public:
  DefaultGenerators() : Generators(default_generators()) {}

  RestorePlan check(const State& saved) override {
    std::vector<std::string> saved_devices;
    for (const auto& tensor : saved.tensors) {
      if (tensor.name.find(':') != std::string::npos) saved_devices.push_back(tensor.name);
    }
    const auto devices = count() - 1;
    if (devices != 0 && devices != saved_devices.size()) {
      refuse(ErrorCode::state_mismatch, "the count of accelerator devices is ",
             saved_devices.size(), " in the checkpoint and ", devices,
             " here; skip \"rng\" to go on with other random numbers");
    }
    auto plan = Generators::check(saved);
    if (devices == 0) plan.ignored = std::move(saved_devices);
    return plan;
  }
};

}  // namespace

std::shared_ptr<Stateful> generator_state() { return std::make_shared<DefaultGenerators>(); }

std::shared_ptr<Stateful> generator_state(NamedGenerators generators) {
  return std::make_shared<Generators>(std::move(generators));
}

}  // namespace stepkeep::libtorch
