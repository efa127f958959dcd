#pragma once

// What the ranks tell each other at the start of a save, so that each knows what to write.

#include <vector>

#include "format/layout.hpp"
#include "policy/division.hpp"
#include "stepkeep/json.hpp"

namespace stepkeep {

/// What must be equal on all ranks: each item's sharing, and a digest of its replicated tensors.
Json item_terms(const std::vector<CapturedItem>& items);

/// What this rank has of each item that is not common.
Json encode_holdings(const std::vector<CapturedItem>& items, const Seat& seat);
/// From every rank's holdings to every rank's duties.
std::vector<Json> assign_duties(const std::vector<Json>& holdings);
/// Whether the ranks have several positions, and yet every item with parameters is common.
bool forgets_positions(const std::vector<Json>& holdings, const std::vector<CapturedItem>& items);
void take_duties(std::vector<CapturedItem>& items, const Json& duties);
/// Whether this is the lowest of the ranks that share such an item.
bool is_first(Sharing sharing, const Seat& seat, const Json& duties);

}  // namespace stepkeep
