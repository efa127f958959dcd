#pragma once

// Which history new saves belong to, and what must give way for that.

#include <cstdint>
#include <map>
#include <string>

#include "store/run_writer.hpp"

namespace stepkeep {

struct Lineage {
  std::string run_id;
  std::int64_t generation = 0;
};

/// From a checkpoint's `reason_key` to why it was passed over.
using Reasons = std::map<std::string, std::string>;
/// Its name, or its address in the mirror, where that name may be another checkpoint's.
inline std::string reason_key(const Entry& entry) {
  return is_remote(entry) ? entry.path.native() : entry.name;
}

/// The checkpoint that the live state came from.
struct Origin {
  Entry entry;
  Needs needs;
  Reasons passed_over;
};

/// As `why_unfit`, and verifies a local entry too. Empty if it is usable.
std::string why_unusable(Disk disk, const Entry& entry, const Needs& needs, std::size_t threads);

/// That of the newest checkpoint, or a first one.
Lineage newest_lineage(const RunWriter& run);
/// One that is newer than everything in the folder, and shares no ranking with it.
Lineage new_lineage(const RunWriter& run);

/// Lets training go on from `origin`, and sets aside the unusable checkpoints ahead of it.
/// Throws Error{behind}, having changed nothing, if a usable one is ahead.
Lineage continue_from(RunWriter& run, Disk disk, Origin origin, std::size_t threads);

/// Sets aside everything ahead of `target`, which must be a healthy checkpoint of this run.
Lineage roll_back(RunWriter& run, const Entry& target, const Reasons& reasons);

/// Throws Error{already_exists} if anything but a checkpoint has a name that `pattern` can give.
void require_free_names(const RunWriter& run, const Path& dir, const std::string& pattern);

}  // namespace stepkeep
