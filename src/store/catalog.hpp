#pragma once

// Reads what a run folder holds. It needs no lock and changes nothing.

#include <optional>
#include <string>
#include <vector>

#include "policy/history.hpp"
#include "stepkeep/checkpoint.hpp"
#include "store/disk.hpp"

namespace stepkeep {

/// The checkpoint in `folder`, with its manifest checked against SHA256SUMS. Empty if the folder is
/// not stepkeep's, or was never committed. Damage goes into `Entry::problem`; an error that may
/// pass is thrown.
std::optional<Entry> read_entry(Disk disk, const Path& folder);

/// Whether the entry's path still leads to that checkpoint, damaged or not.
bool is_still_there(Disk disk, const Entry& entry);

struct Catalog {
  History history;    ///< The live checkpoints, with their late metrics.
  History abandoned;  ///< Set aside by the journal, but not yet moved.
  History set_aside;
  History exports{};  ///< Those that lie among the checkpoints. See `read_exports`.
  Journal journal;
  std::vector<std::string> others;  ///< The visible names that are no checkpoints.

  [[nodiscard]] bool is_empty() const {
    return history.empty() && abandoned.empty() && set_aside.empty();
  }
};

Catalog read_catalog(Disk disk, const Path& dir);
/// As `read_catalog`, but in a folder of exports alone, those stand in for its checkpoints.
Catalog read_run_or_exports(Disk disk, const Path& dir);

/// The exports in the catalog's run folder `dir`, and then those under its exports/.
History read_exports(Disk disk, const Path& dir, const Catalog& catalog);

/// Adds `found` to the live or the abandoned ones, as the catalog's journal says.
void apply_journal(History found, Catalog& catalog);

/// The rules that the newest checkpoint was saved under.
Retention recorded_retention(const History& history);

CheckpointInfo describe(const Entry& entry);
/// The live checkpoints, oldest first, followed by those set aside.
std::vector<CheckpointInfo> describe(const Catalog& catalog, const Retention& rules);

}  // namespace stepkeep
