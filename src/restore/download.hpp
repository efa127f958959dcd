#pragma once

#include "base/reporter.hpp"
#include "ranks/coordinator.hpp"
#include "store/repository.hpp"

namespace stepkeep {

/// Brings the mirror's checkpoint into the run folder, verified. Every rank takes a share of the
/// files. The main rank's `entry` counts, and becomes the copy.
void download_from_mirror(Repository& repository, Entry& entry, Coordinator& ranks,
                          Reporter& reporter, const Interrupt& interrupt);

/// Downloads the best checkpoint if only the mirror has it, so that the run folder can rank by it.
void download_best(Repository& repository, Coordinator& ranks, Reporter& reporter,
                   const Interrupt& interrupt);

}  // namespace stepkeep
