#pragma once

#include "base/reporter.hpp"
#include "io/environment.hpp"
#include "items/items.hpp"

namespace stepkeep {

/// On the main rank: whether an export of the `live` items would hold a model's adapters alone.
bool exports_only_adapters(const Items& items, const std::vector<CapturedItem>& live,
                           const Settings& settings, Disk disk);

/// Collective, while no save is under way: exports the live weights, and returns the folder. The
/// main rank's `manifest` describes their state.
Path export_live_weights(Items& items, Manifest manifest, const ExportOptions& options,
                         const Settings& settings, const Environment& environment,
                         Coordinator& ranks, Reporter& reporter);

}  // namespace stepkeep
