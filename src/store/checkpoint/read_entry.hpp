#pragma once

#include "io/disk.hpp"
#include "policy/history.hpp"

namespace stepkeep {

/// The checkpoint in `folder`, with its manifest checked against SHA256SUMS. Empty if the folder is
/// not stepkeep's, or was never committed. Damage goes into `Entry::problem`; an error that may
/// pass is thrown.
std::optional<Entry> read_entry(Disk disk, const Path& folder);

/// Whether the entry's path still leads to that checkpoint, damaged or not.
bool is_still_there(Disk disk, const Entry& entry);

}  // namespace stepkeep
