#pragma once

#include <cstdint>

#include "io/file_system.hpp"

namespace stepkeep {

/// The bytes that this process could still use: the least that the machine, its control group and
/// that group's ancestors have left, with file caches counted as free. `root` holds proc/ and sys/.
std::uint64_t spare_memory(const Path& root = "/");

}  // namespace stepkeep
