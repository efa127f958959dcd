#pragma once

#include <cstdint>
#include <memory>
#include <set>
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
  /// Each has some of the tensors, as pipeline stages do, and gets those back by their names. The
  /// ranks' values are merged: objects by member, and arrays that differ end to end.
  partitioned,
};

/// Where an item wants its saved tensors to go.
struct RestorePlan {
  /// Live tensors, or new ones that `apply` will put in place. The core matches them with the saved
  /// ones by name, and refuses any difference in names, shapes or dtypes.
  std::vector<Tensor> targets{};
  /// Saved tensors that have no use here. The caller is told of them.
  std::vector<std::string> ignored{};
};

/// What a `per_rank` item learns of a checkpoint that another count of ranks has saved.
struct Resharding {
  std::int64_t saved_ranks = 0;
  /// Differs by rank, item and saved state, and is the same in every such resume.
  std::uint64_t seed = 0;
};

/// What the program has chosen for an item, and a restore replaces unless `keep_live` names it.
struct ItemOptions {
  /// By name, such as "lr". A schedule's are together under "scheduler".
  boost::json::object values{};
  /// The same for an optimizer and its schedulers, whose "lr" and "scheduler" are kept together.
  const void* optimizer = nullptr;
};

class Stateful;

/// An item with the name to track it under.
struct NamedItem {
  std::string name{};
  std::shared_ptr<Stateful> item{};
};

/// The moments of a run at which an item may warn.
enum class Stage : std::uint8_t { start, first_step, second_step, end };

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
  /// An item whose value changes must override this, which only throws if the values differ.
  virtual void apply(const State& saved);

  /// In place of `check` and `apply`, for an item that has no saved state of its own because the
  /// count of ranks has changed. `first` is what rank 0 has saved. Returns whether it goes on from
  /// there; if not, it is listed as left behind. A generator takes the seed, and returns false.
  virtual bool reshard(const State& /*first*/, const Resharding& /*resharding*/) { return false; }

  /// Asked once, when the item is tracked.
  virtual ItemOptions options() { return {}; }

  /// Before `check`: the options that this restore must leave as the program has them. "params"
  /// allows for parameters that were added or removed since the save.
  virtual void keep_live(const std::set<std::string>& /*options*/) {}

  /// State that comes along with this item, as a framework's generators do with its models. Asked
  /// once, when the item is tracked. Each gives way to anything else that is tracked under its
  /// name, and a checkpoint may lack it.
  virtual std::vector<NamedItem> companion_items() { return {}; }

  /// What the user should be warned of, such as a reason that a resume will not be exact. May be
  /// empty.
  virtual std::string warning_at(Stage /*stage*/) { return {}; }
};

}  // namespace stepkeep
