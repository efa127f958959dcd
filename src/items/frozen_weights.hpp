#pragma once

#include <map>
#include <string>
#include <vector>

#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// Stands for the weights that one rank has left out of an item.
struct Fingerprint {
  std::string layout;  ///< The owner, and which slices it has. Only equal layouts can be compared.
  std::string digest;  ///< Empty if those weights have no elements.
};

/// How a weight began.
struct StartingWeight {
  std::string digest;
  std::uint64_t sample = 0;
};

/// The live weights that one save has left out. It is right only if they are as they began.
class LeftOutWeights {
 public:
  void add(Tensor live, StartingWeight start);

  /// Whether `have_changed` is worth leaving to another thread, and is safe there.
  [[nodiscard]] bool can_be_checked_later() const;
  /// On the trainer's thread: a quick look, which finds all but sparse changes. After it, any
  /// thread may call `have_changed`, and that reads the values as they are then.
  [[nodiscard]] bool samples_have_changed();
  [[nodiscard]] bool have_changed(std::size_t threads) const;

 private:
  std::vector<Tensor> live_;
  std::vector<StartingWeight> starts_;
};

/// Which of an item's parameters `trainable_only` may leave out: those that are frozen, and have
/// the values that a new process starts with.
///
/// Only the values can tell. No framework counts every write, and a parameter may be thawed,
/// trained and frozen again between two saves.
class FrozenWeights {
 public:
  /// Takes the frozen ones among `live` for the starting weights.
  FrozenWeights(std::vector<Tensor> live, std::size_t threads);

  /// The starting weights that are now trainable, or have other values.
  [[nodiscard]] std::vector<std::string> changed(std::vector<Tensor> live,
                                                 std::size_t threads) const;
  /// From now on, that one is saved.
  void always_save(const std::string& name) { starts_.erase(name); }

  /// Takes the starting weights that are still frozen out of `tensors`, and returns them.
  std::vector<Tensor> leave_out(std::vector<Tensor>& tensors) const;
  /// Stands for tensors that `leave_out` has returned.
  [[nodiscard]] Fingerprint fingerprint(const std::vector<Tensor>& left_out,
                                        std::int64_t owner) const;
  /// Adds such tensors to `all`. Returns false if a starting weight is not among them.
  [[nodiscard]] bool hand_over(std::vector<Tensor> left_out, LeftOutWeights& all) const;

 private:
  std::map<std::string, StartingWeight> starts_;  ///< By name.
};

}  // namespace stepkeep
