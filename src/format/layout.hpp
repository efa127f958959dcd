#pragma once

// Which files a checkpoint's items become.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "format/manifest.hpp"
#include "stepkeep/stateful.hpp"

namespace stepkeep {

/// An item's state, ready to be saved.
struct CapturedItem {
  std::string name;
  State state;
  Json contract{};
  bool trainable_only = false;  ///< Frozen parameters were left out.
};

std::uint64_t total_bytes(const std::vector<Tensor>& tensors);

/// A file to write: `head`, then the bytes of each tensor.
struct FilePlan {
  std::string name;
  std::string head;
  std::vector<Tensor> tensors{};

  [[nodiscard]] std::uint64_t bytes() const;
};

struct CheckpointPlan {
  std::vector<FilePlan> files;
  std::map<std::string, ItemRecord> items;
};

/// Lays the items out, with tied tensors once. No shard holds more than `max_shard_bytes` of
/// tensors, unless one tensor does. Large items are cut finer, to give each of `lanes` a file.
CheckpointPlan plan_files(std::vector<CapturedItem> items, std::uint64_t max_shard_bytes,
                          std::size_t lanes);

}  // namespace stepkeep
