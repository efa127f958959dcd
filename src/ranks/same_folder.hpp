#pragma once

// Whether the ranks share a file system. A bucket is the same for all, and passes both checks.

#include "io/disk.hpp"
#include "ranks/coordinator.hpp"

namespace stepkeep {

/// Throws Error{ranks_disagree} unless this rank sees `path`, which rank 0 has just seen. On a
/// mount that shows new files late, it waits for that first.
void require_visible(Disk disk, const Path& path);

/// Throws Error{ranks_disagree} on every rank, unless all see what rank 0 makes in `dir`, which it
/// has locked.
void require_same_folder(Coordinator& ranks, Disk disk, const Path& dir);

}  // namespace stepkeep
