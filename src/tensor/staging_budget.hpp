#pragma once

#include <limits>

#include "base/parallel.hpp"
#include "stepkeep/settings.hpp"

namespace stepkeep {

/// How many of the `wanted` bytes a snapshot or a download may take now. `held` are its already.
std::size_t staging_budget(const Settings& settings, const HostShare& share,
                           std::size_t wanted = std::numeric_limits<std::size_t>::max(),
                           std::size_t held = 0);

}  // namespace stepkeep
