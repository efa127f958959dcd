#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "stepkeep/json.hpp"
#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// One item's state: tensors plus a JSON value. Either may be absent.
struct State {
  std::vector<Tensor> tensors{};
  Json value{};
};

/// Which ranks have the same state for an item, apart from any tensors that are slices.
enum class Sharing : std::uint8_t {
  replicated,    ///< All of them. It is saved once.
  per_rank,      ///< None, as with generators. Each rank gets its own back.
  per_position,  ///< Those with the same `World::position`. The first of them saves it.
};

/// Where an item wants its saved tensors to go.
struct RestorePlan {
  /// Live tensors, or new ones that `apply` will put in place. The core matches them with the saved
  /// ones by name, and refuses any difference in names, shapes or dtypes.
  std::vector<Tensor> targets{};
  /// Saved tensors that have no use here. The caller is told of them.
  std::vector<std::string> ignored{};
};

/// A part of the training state. Every call comes on the thread that called the Checkpointer.
class Stateful {
 public:
  virtual ~Stateful() = default;

  /// Describes the live state. Called afresh for every save; must not change anything.
  virtual State capture() = 0;

  /// What must be equal on resume for this item's state to make sense. It is compared as part of
  /// the contract, under the item's name, unless either side is null.
  virtual Json contract() { return nullptr; }

  /// Asked once, when the item is tracked.
  virtual Sharing sharing() { return Sharing::replicated; }

  /// The first phase of a restore: throws if `saved` does not fit, and changes nothing live.
  /// The saved tensors are verified, and `Tensor::read` gives their values. Saved slices appear
  /// joined, and a target that is a slice gets its block.
  virtual RestorePlan check(const State& /*saved*/) { return {.targets = capture().tensors}; }

  /// The second phase, once every item has passed and the targets are filled: takes over the rest.
  virtual void apply(const State& /*saved*/) {}
};

}  // namespace stepkeep
