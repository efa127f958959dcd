#pragma once

// Which checkpoints shed their training state, and what that is.

#include <string>
#include <vector>

#include "policy/history.hpp"

namespace stepkeep {

/// Those of `history` that are older than the newest `keep_full_last` whole ones, or than two if
/// that is more. Automatic saves count only against each other. Exempt entries stay whole.
std::vector<const Entry*> to_shed(const History& history, const Retention& rules);

/// The items that such a checkpoint loses. None, if it has no weights.
///
/// Any item may be an average or a config, so only known training state goes: an optimizer's
/// tensors, a little that each rank has for itself, and what is named as such.
std::vector<std::string> training_state_of(const Manifest& manifest);

/// Throws Error{state_mismatch} if `entry` has shed what it takes to do `what`, such as "roll back
/// to".
void require_training_state(const Entry& entry, std::string_view what);

}  // namespace stepkeep
