#pragma once

// Which files a checkpoint's items become.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "format/manifest.hpp"
#include "format/names.hpp"
#include "stepkeep/stateful.hpp"

namespace stepkeep {

bool has_slices(const std::vector<Tensor>& tensors);
/// Data parallelism keeps only parameters and optimizer state equal on all ranks.
bool is_equal_everywhere(const Tensor& tensor);

/// What one rank writes of an item that is not spread over all of them.
struct Assignment {
  std::int64_t owner = 0;
  std::optional<std::size_t> part = 0;  ///< Empty if a replica writes it.
  std::size_t parts = 1;
  bool writes_the_rest = true;  ///< Besides its slices: the other tensors, and the value.

  bool operator==(const Assignment&) const = default;
};

/// Counts of a tensor's elements.
struct NonFinite {
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;

  NonFinite& operator+=(const NonFinite& more) {
    nans += more.nans;
    infinities += more.infinities;
    return *this;
  }
};
/// Only the tensors that have any.
using NonFiniteByName = std::map<std::string, NonFinite>;

/// An item's state, ready to be saved.
struct CapturedItem {
  std::string name;
  State state;
  Json contract{};
  Json identity{};
  Json options{};
  bool is_optional = false;
  bool trainable_only = false;                          ///< Frozen parameters were left out.
  std::map<std::string, std::string> frozen_weights{};  ///< As in `ItemRecord`.
  Sharing sharing = Sharing::replicated;
  Assignment assignment{};
  NonFiniteByName non_finite_at_start{};  ///< So much is no divergence.
  bool is_alike_everywhere = true;  ///< Whether all ranks' tensors have the same names and shapes.
  std::set<std::string> unchanged{};  ///< Tensors that are likely as in earlier saves.
  std::vector<Tensor> left_out{};     ///< By `trainable_only`, until they are checked.

  [[nodiscard]] bool is_model() const { return name == names::model; }
  /// Whether exports and averages take it.
  [[nodiscard]] bool is_weights() const;
  /// Whether every rank has all of it, so that any can write its parameters and optimizer state.
  [[nodiscard]] bool is_common() const {
    return sharing == Sharing::replicated && !has_slices(state.tensors);
  }
  /// Whether the ranks plan a common item's files together, provided that it is alike on all: it
  /// has tensors that others may write, or is enough work for rank 0 to be spared some of those.
  [[nodiscard]] bool is_worth_dividing() const;
  /// Whether it is one of several parts that a restore joins.
  [[nodiscard]] bool is_joined() const {
    return sharing == Sharing::partitioned || has_slices(state.tensors);
  }
};

std::uint64_t total_bytes(std::span<const Tensor> tensors);
/// The item's JSON value, as its file has it.
std::string value_text(const CapturedItem& item);

/// What one rank has of an item, and the replica that saves it has not.
struct Variant {
  std::string item;
  std::int64_t owner = 0;
  std::vector<Tensor> tensors{};
  std::string value{};                 ///< Its `value_text`, or empty if that is the same.
  std::vector<std::string> without{};  ///< The item's tensors that this rank lacks.
  // As in the CapturedItem, for the NaN guard.
  bool is_model = false;
  NonFiniteByName non_finite_at_start{};
};

/// A file to write: `head`, then the bytes of each tensor.
struct FilePlan {
  std::string name;
  std::string head;
  std::vector<Tensor> tensors{};
  // As in the CapturedItem, for the NaN guard.
  bool is_model = false;
  NonFiniteByName non_finite_at_start{};
  bool is_unchanged = false;  ///< An earlier checkpoint is likely to have the same file.

  [[nodiscard]] std::uint64_t bytes() const;
};

struct CheckpointPlan {
  std::vector<FilePlan> files;
  std::map<std::string, ItemRecord> items;
  std::map<std::string, Json> outlines;  ///< Of this rank's parts of those that must be joined.
  bool digest_chunks = true;
  std::map<std::string, ItemPart> variants{};  ///< This rank's, by item.
};

/// Every rank must be given the same, apart from `rank`.
struct FileLayout {
  std::uint64_t max_shard_bytes = 0;  ///< Of tensors in one file, unless one tensor has more.
  std::size_t lanes = 1;              ///< Large items are cut finer, to give each lane a file.
  std::size_t rank = 0;
  std::size_t writers = 1;  ///< The common items are spread over the first so many ranks.
};

/// This rank's files and item parts, with tied tensors once. Common items are recorded by rank 0.
CheckpointPlan plan_files(std::vector<CapturedItem> items, const FileLayout& layout);
/// Adds the files of this rank's variants to `plan`.
void plan_variants(std::vector<Variant> variants, const FileLayout& layout, CheckpointPlan& plan);

}  // namespace stepkeep
