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

/// Where a process sits among the ranks.
struct Seat {
  int rank = 0;
  int size = 1;
  int position = 0;
};

/// The number that the ranks with the same state have in common: a rank, a position, or 0.
std::int64_t owner_of(Sharing sharing, const Seat& seat);

/// What one rank has of an item. Ranks with equal holdings are replicas.
struct Holding {
  std::int64_t owner = 0;
  std::string slices;  ///< A digest of which ones it has.

  auto operator<=>(const Holding&) const = default;
};

/// From each rank's holding to its duty: the first replica of each holding writes it.
std::vector<Duty> divide(std::span<const Holding> holdings);

/// Throws Error{world_mismatch}, with both counts, unless `rule` allows what they are.
void require_world(const Entry& entry, int size, OnWorldChange rule);

/// Throws Error{world_mismatch} if an item was saved by other positions than the `live` ones.
void require_positions(const Entry& entry, const std::string& item,
                       const std::set<std::int64_t>& live);

/// Whose saved part of the item belongs at `seat`. Empty for an item of each rank's own, if the
/// count of ranks has changed.
std::optional<std::int64_t> saved_owner(const Manifest& manifest, const std::string& item,
                                        Sharing live, const Seat& seat);

}  // namespace stepkeep
