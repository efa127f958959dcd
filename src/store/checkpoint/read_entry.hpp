#pragma once

#include "io/disk.hpp"
#include "policy/history.hpp"

namespace stepkeep {

/// The checkpoint in `folder`, with its manifest checked against the commit file. Empty if the
/// folder is not stepkeep's, or was never committed. Damage goes into `Entry::problem`; an error
/// that may pass is thrown.
std::optional<Entry> read_entry(Disk disk, const Path& folder);

/// The name of the folder's commit file, if it has one.
std::string_view commit_file_in(Disk disk, const Path& folder);

/// Whether the entry's path still leads to that checkpoint, damaged or not, and it has not
/// been shed since.
bool is_still_there(Disk disk, const Entry& entry);

}  // namespace stepkeep
