#pragma once

#include <string>

#include "io/disk.hpp"

namespace stepkeep {

/// Where the checkpoint `name` waits while it is being replaced.
Path replaced_path(const Path& dir, const std::string& name);

/// Removes the journal's draft, once the journal is whole.
void clear_journal_draft(Disk disk, const Path& dir);
/// Removes the folder if it was being written or deleted in place, and nobody is at that.
void clear_if_unfinished(Disk disk, const Path& folder);

/// Removes what was half written or half deleted in the run folder, and puts back a checkpoint
/// whose replacement never arrived. No other job may be writing there.
void clear_leftovers(Disk disk, const Path& dir, bool is_lock_exclusive);

}  // namespace stepkeep
