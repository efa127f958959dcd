#pragma once

// The tree through which the ranks' messages go, so that none has to serve all the others. Rank 0
// is its root.

#include <algorithm>
#include <cstddef>
#include <ranges>

namespace stepkeep::tree {

/// Three levels below the root hold 1,110 ranks, and four hold 11,110.
inline constexpr std::size_t fan_out = 10;

inline std::size_t parent_of(std::size_t rank) { return (rank - 1) / fan_out; }

inline auto children_of(std::size_t rank, std::size_t size) {
  return std::views::iota(std::min(rank * fan_out + 1, size),
                          std::min((rank + 1) * fan_out + 1, size));
}

/// The child of `rank` through which a message gets to `target`, which is below it.
inline std::size_t child_towards(std::size_t rank, std::size_t target) {
  while (target > fan_out * (rank + 1)) target = parent_of(target);
  return target;
}

}  // namespace stepkeep::tree
