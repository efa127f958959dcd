#pragma once

#include "io/disk.hpp"
#include "policy/placement.hpp"
#include "ranks/coordinator.hpp"

namespace stepkeep {

BOOST_DESCRIBE_STRUCT(Transfer, (), (from, to, name, bytes))

/// Does this rank's transfers, out of its `folder` and into it. If its disk fails it still goes
/// through them all, so that no other rank is left waiting, and throws at the end.
void move_files(Transport& transport, int rank, const std::vector<Transfer>& transfers, Disk disk,
                const Path& folder);

}  // namespace stepkeep
