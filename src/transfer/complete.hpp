#pragma once

#include <vector>

#include "transfer/checkpoint_writer.hpp"

namespace stepkeep {

/// Completes `entry`, whose manifest lacks its items, files and health, from what each rank has
/// written into `staged` and whatever else is there. All but SHA256SUMS is then durable. Throws
/// Error{unhealthy} where `on_nan` refuses, and Error{invalid_use} for slices that do not add up.
Entry complete_checkpoint(Disk disk, const Path& staged, Entry entry,
                          std::vector<Contribution> contributions, const Settings& settings);

}  // namespace stepkeep
