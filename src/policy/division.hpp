#pragma once

// Which rank writes which part of an item, and which part it gets back.

#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "format/layout.hpp"
#include "policy/history.hpp"

namespace stepkeep {

struct RankInfo {
  int rank = 0;
  int size = 1;
  int position = 0;
};

/// The number that the ranks with the same state have in common: a rank, a position, or 0.
std::int64_t owner_of(Sharing sharing, const RankInfo& rank_info);

/// What one rank has of an item. Ranks with equal holdings are replicas.
struct Holding {
  std::int64_t owner = 0;
  std::string slices;  ///< A digest of which ones it has.
  /// If the item is to be joined from parts, a digest of its other tensors. Replicas may differ
  /// here.
  std::string rest{};

  auto operator<=>(const Holding&) const = default;
};

/// From each rank's holding to its assignment: the first replica of each holding writes it.
std::vector<Assignment> divide(std::span<const Holding> holdings);

/// By rank: its share of the files that a restore relies on. On the count of ranks that saved them,
/// each gets the parts that it wrote.
std::vector<std::vector<std::string>> files_to_verify(const Manifest& manifest, std::size_t ranks);

/// Throws Error{world_mismatch}, with both counts, unless `rule` allows what they are.
void require_world(const Entry& entry, int size, OnWorldChange rule);

/// Throws Error{world_mismatch} if an item was saved by other positions than the `live` ones.
void require_positions(const Entry& entry, const std::string& item,
                       const std::set<std::int64_t>& live);

/// `unused` has, by rank, the saved tensors of partitioned items that it has no place for. Throws
/// Error{state_mismatch} for those that no rank takes.
void require_a_rank_for_each(const Entry& entry,
                             const std::vector<std::vector<std::string>>& unused);

/// Whose saved part of the item belongs at `rank_info`. Empty for an item of each rank's own, if
/// the count of ranks has changed.
std::optional<std::int64_t> saved_owner(const Manifest& manifest, const std::string& item,
                                        Sharing live, const RankInfo& rank_info);

/// For an item that has no such owner. The seed follows from what rank 0 has saved, so that runs
/// with different seeds stay different.
Resharding resharding_of(const Entry& entry, const std::string& item, const RankInfo& rank_info);

}  // namespace stepkeep
