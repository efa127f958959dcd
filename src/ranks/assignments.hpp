#pragma once

// What the ranks tell each other at the start of a save, so that each knows what to write.

#include "ranks/coordinator.hpp"

namespace stepkeep {

/// What one rank has of each item that is not common to all.
struct Holdings {
  int position = 0;
  std::map<std::string, Holding> items{};
};

/// What one rank writes of those.
struct Assignments {
  bool is_first_of_position = true;
  std::map<std::string, Assignment> items{};
};

BOOST_DESCRIBE_STRUCT(Holding, (), (owner, slices))
BOOST_DESCRIBE_STRUCT(Holdings, (), (position, items))
BOOST_DESCRIBE_STRUCT(Assignment, (), (owner, part, parts, writes_the_rest))
BOOST_DESCRIBE_STRUCT(Assignments, (), (is_first_of_position, items))

/// What must be equal on all ranks: each item's sharing, and a digest of its replicated tensors.
Json item_terms(const std::vector<CapturedItem>& items);

Holdings holdings_of(const std::vector<CapturedItem>& items, const RankInfo& rank_info);
/// Both are by rank.
std::vector<Assignments> assign(const std::vector<Holdings>& holdings);

}  // namespace stepkeep
