#pragma once

// Weights from anywhere, under the names and dtypes of the live ones.

#include <optional>

#include "io/disk.hpp"
#include "policy/division.hpp"
#include "policy/history.hpp"
#include "policy/matching.hpp"
#include "restore/rename.hpp"
#include "stepkeep/checkpoint.hpp"
#include "stepkeep/stateful.hpp"

namespace stepkeep {

struct Weights {
  Path source;
  std::vector<Tensor> tensors;
  ItemRecord record{};  ///< If they come from a checkpoint.
  /// Whether they come from an export that does without this tensor of the model, by design.
  std::function<bool(const Tensor& live)> does_without = [](const Tensor&) { return false; };
};

/// The tensors at `path`, if it is a safetensors file or index, or a folder that has one for `item`
/// and is no checkpoint. A file that belongs to a checkpoint is verified.
std::optional<Weights> read_weight_files(Disk disk, const Path& path, const std::string& item,
                                         std::size_t threads, Verify method = Verify::fast);

/// The verified tensors of one item, as the rank at `rank_info` gets them. The checkpoint's other
/// items may be damaged.
Weights read_weights(Disk disk, const Entry& entry, const std::string& item, std::size_t threads,
                     Verify method, const RankInfo& rank_info = {});

/// Renames and converts as `options` say, and warns of each rule that matches nothing.
/// Throws Error{invalid_use} if they exclude everything.
std::vector<Tensor> adapt(std::vector<Tensor> saved, Stateful& live, const LoadOptions& options,
                          const Warn& warn);

/// The differences that `options` allow. If the saved item is `trainable_only`, frozen parameters
/// may be missing too.
Allowances allowances_for(const LoadOptions& options, bool trainable_only);

}  // namespace stepkeep
