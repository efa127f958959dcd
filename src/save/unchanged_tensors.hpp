#pragma once

#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "format/layout.hpp"

namespace stepkeep {

/// Guesses which tensors training leaves alone, so that they get files of their own. A wrong guess
/// costs only disk, because a file is shared only if all its bytes are equal.
///
/// Trainable parameters and optimizer state never count. Of the rest, samples of the values decide.
class UnchangedTensors {
 public:
  /// An item has no such files unless they would hold `least_bytes`, and a quarter of it.
  explicit UnchangedTensors(std::uint64_t least_bytes) : least_bytes_(least_bytes) {}

  /// Forgets what has changed so far.
  void start_over() { samples_.clear(); }
  /// Sets each item's `unchanged`. At a first look, that has the frozen parameters.
  void mark(std::vector<CapturedItem>& items, bool has_other_ranks);

 private:
  /// By a tensor's name. Empty once it has changed.
  using Samples = std::unordered_map<std::string, std::optional<std::uint64_t>>;

  [[nodiscard]] bool is_enough(const std::vector<const Tensor*>& tensors,
                               const CapturedItem& item) const;

  std::uint64_t least_bytes_;
  std::map<std::string, Samples> samples_;  ///< By item.
};

}  // namespace stepkeep
