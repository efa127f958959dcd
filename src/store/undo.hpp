#pragma once

// What it takes to undo a rollback. Nothing here does I/O.

#include "store/catalog.hpp"

namespace stepkeep {

/// `rollback_to`, with a record of what it sets aside, by which it can be undone.
Rollback undoable_rollback_to(const Catalog& run, const Entry& target);

struct Undo {
  Rollback rollback;  ///< What the journal records for the undo.
  History restored;   ///< Oldest first, and never empty. The run will end with the last.
  History set_aside;  ///< Those that were saved since the rollback.
};

/// For the last rollback of the run in `dir` that has not been undone. Throws Error{not_found} if
/// there is none, or if the checkpoint with which the run ended before it has been deleted.
Undo plan_undo(const Catalog& run, const Path& dir);

}  // namespace stepkeep
