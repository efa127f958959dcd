#pragma once

#include "run/context.hpp"
#include "store/repository.hpp"

namespace stepkeep {

/// Brings the mirror's checkpoint into the run folder, verified. Every rank takes a share of the
/// files. The main rank's `entry` counts, and becomes the copy.
void download_from_mirror(RunContext& run, Repository& repository, Entry& entry);

/// With `keep_best`, does that for the best checkpoint, so that the run folder can rank by it.
void download_best(RunContext& run, Repository& repository);

}  // namespace stepkeep
