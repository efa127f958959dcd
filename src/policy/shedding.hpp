#pragma once

// Which checkpoints shed their training state, and what that is.

#include <functional>
#include <string>
#include <vector>

#include "policy/history.hpp"

namespace stepkeep {

/// Those of `history` that are older than the newest `keep_full_last` whole ones, and never than
/// fewer than two. Tagged ones, and those that a user has renamed or copied, stay whole.
std::vector<const Entry*> to_shed(const History& history, const Retention& rules);

/// The items that such a checkpoint loses. None, if it has no weights.
///
/// Weights stay, and so do tensors in their shapes, as an average has them, unless those are an
/// optimizer's. Of the rest, what may be a config stays: an item that is small, the same for all
/// ranks, and has no options.
std::vector<std::string> training_state_of(
    const Manifest& manifest,
    const std::function<std::vector<Tensor>(const std::string& item)>& tensors_of);

/// Throws Error{state_mismatch} if `entry` has shed what it takes to do `what`, such as "resume
/// from".
void require_training_state(const Entry& entry, std::string_view what);

}  // namespace stepkeep
