#pragma once

#include "reliability/simulated_disk.hpp"

namespace stepkeep::test {

/// A hash that is equal for states which differ only in random ids, in the lock file, or inside a
/// scratch folder, which is only ever deleted. One audit stands for all of them.
std::size_t fingerprint(const DiskState& disk);

}  // namespace stepkeep::test
