#pragma once

#include <string>

#include "io/disk.hpp"

namespace stepkeep {

/// Where the checkpoint `name` waits while it is being replaced.
Path replaced_path(const Path& dir, const std::string& name);

/// Removes what was half written or half deleted in the run folder, and puts back a checkpoint
/// whose replacement never arrived. The caller holds the writer's lock.
void clear_leftovers(Disk disk, const Path& dir);

}  // namespace stepkeep
