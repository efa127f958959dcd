#pragma once

#include <cstring>
#include <utility>

#include "examples.hpp"
#include "support/basics.hpp"

namespace stepkeep::test {

/// Whether two tensors have the same dtype, shape and bits.
inline ::testing::AssertionResult same_bits(const torch::Tensor& a, const torch::Tensor& b) {
  const auto x = a.resolve_conj().resolve_neg().contiguous();
  const auto y = b.resolve_conj().resolve_neg().contiguous();
  if (x.dtype() != y.dtype() || x.sizes() != y.sizes()) {
    return ::testing::AssertionFailure()
           << x.toString() << x.sizes() << " against " << y.toString() << y.sizes();
  }
  return ::testing::AssertionResult(x.numel() == 0 ||
                                    std::memcmp(x.data_ptr(), y.data_ptr(), x.nbytes()) == 0);
}

/// A copy of all of a module's parameters, end to end.
inline torch::Tensor weights_of(const torch::nn::Module& module) {
  Parameters parts;
  for (const auto& parameter : module.parameters()) parts.push_back(parameter.detach().flatten());
  return torch::cat(parts);
}

/// Two parameters of one shape, which only their names tell apart.
inline std::shared_ptr<Bag> twins() {
  return std::make_shared<Bag>(
      libtorch::NamedTensors{{"a", torch::randn({2, 3})}, {"b", torch::randn({2, 3})}});
}

/// An item as another program might have written it.
class Given final : public Stateful {
 public:
  explicit Given(State state) : state_(std::move(state)) {}
  State capture() override { return state_; }

 private:
  State state_;
};

class WithTorch : public InScratchFolder {
 protected:
  WithTorch() { torch::manual_seed(1); }

  [[nodiscard]] Checkpointer open() const { return Checkpointer({.dir = dir, .quiet = true}); }

  /// The warnings of a run of three steps.
  static std::string warnings_of(
      Checkpointer& checkpoints, const std::function<void(Step)>& update = [](Step) {}) {
    const auto text = std::make_shared<std::string>();
    checkpoints.add_listener([text](const Event& event) {
      if (event.kind == Event::Kind::warning) *text += event.message;
    });
    const auto first = checkpoints.on_train_begin().step + 1;
    for (auto step = first; step < first + 3; ++step) {
      update(step);
      checkpoints.on_step_end(step);
    }
    checkpoints.on_train_end();
    return *text;
  }

  /// Tracks `objects`, and saves them as step 1.
  template <class... Objects>
  void save(Objects&... objects) const {
    auto checkpoints = open();
    libtorch::track(checkpoints, objects...);
    checkpoints.save(1);
    checkpoints.wait();
  }

  template <class... Objects>
  void restore(Objects&... objects) const {
    auto checkpoints = open();
    libtorch::track(checkpoints, objects...);
    checkpoints.restore();
  }

  void save_item(std::shared_ptr<Stateful> item) const {
    auto checkpoints = open();
    checkpoints.track("item", std::move(item));
    checkpoints.save(1);
    checkpoints.wait();
  }

  void restore_item(std::shared_ptr<Stateful> item) const {
    auto checkpoints = open();
    checkpoints.track("item", std::move(item));
    checkpoints.restore();
  }

  [[nodiscard]] fs::path saved_file(const std::string& name) const {
    return dir / "step-00000001" / name;
  }
};

}  // namespace stepkeep::test
