#pragma once

// What to keep.

#include <optional>
#include <vector>

#include "policy/history.hpp"

namespace stepkeep {

/// The entries that no rule keeps, oldest first. Besides what the rules name, these always stay:
/// the newest healthy one, the newest whole one, the newest unhealthy one,
/// tagged ones, those that a user has renamed or copied, and those that cannot be read.
///
/// Automatic saves take no other's place. Of them, the newest two stay, or with `keep_last` those
/// that are among so many newest. While nothing has `best_metric`, what ranked before stays.
///
/// With `replaces`, an entry also goes if a newer one has its name and is no less fit to resume.
std::vector<const Entry*> to_prune(const History& history, const Retention& rules,
                                   bool replaces = false);

/// Whether it is kept for its own step's sake, so that no later save can stand in for it.
bool is_irreplaceable(const Manifest& save, std::optional<double> to_beat, const Retention& rules);

/// The value that a metric must beat for `keep_best` to keep it. Empty while there is room.
std::optional<double> value_to_beat(const History& history, const Retention& rules);

/// Whether `keep_best` would keep a checkpoint with these metrics.
bool earns_a_place(const Metrics& metrics, std::optional<double> to_beat, const Retention& rules);

}  // namespace stepkeep
