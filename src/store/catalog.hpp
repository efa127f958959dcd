#pragma once

// Reads what a run folder holds. It needs no lock and changes nothing.

#include <optional>
#include <string>
#include <vector>

#include "io/disk.hpp"
#include "policy/history.hpp"
#include "stepkeep/checkpoint.hpp"
#include "store/checkpoint/read_entry.hpp"

namespace stepkeep {

struct Catalog {
  History history{};    ///< The live checkpoints, with their late metrics.
  History abandoned{};  ///< Set aside by the journal, but not yet moved.
  History set_aside{};
  History exports{};  ///< Those that lie among the checkpoints. See `read_exports`.
  Journal journal{};
  std::vector<std::string> others{};  ///< The visible names that are no checkpoints.

  [[nodiscard]] bool is_empty() const {
    return history.empty() && abandoned.empty() && set_aside.empty();
  }
};

Catalog read_catalog(Disk disk, const Path& dir);
/// The exports in the catalog's run folder `dir`, and then those under its exports/.
History read_exports(Disk disk, const Path& dir, const Catalog& catalog);

/// Adds `found` to the live or the abandoned ones, as the catalog's journal says.
void apply_journal(History found, Catalog& catalog);

/// Those of the catalog's set-aside and abandoned checkpoints that have one of `ids`, oldest first.
/// Each has the name that it had while it was live. Copies of what is live are left out.
History find_set_aside(const Catalog& catalog, const std::set<std::string>& ids);

/// The totals of the last save of the run `run_id`, which may have been set aside since.
SavingCost cost_of(const Catalog& catalog, const std::string& run_id);

CheckpointInfo describe(const Entry& entry);

}  // namespace stepkeep
