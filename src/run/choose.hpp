#pragma once

// Picks the checkpoint to restore, falling back where that is allowed.

#include <map>
#include <string>

#include "policy/contract.hpp"
#include "run/lineage.hpp"
#include "stepkeep/event.hpp"
#include "stepkeep/stateful.hpp"
#include "store/lookup.hpp"
#include "transfer/hash_file.hpp"

namespace stepkeep {

struct Demands {
  Needs needs;
  Contract contract;
  std::vector<std::string> accept_changes;
};

struct Choice {
  Origin origin;
  std::map<std::string, State> saved;  ///< Every needed item, verified.
};

/// Damage, bad health and missing items are reasons to fall back. Anything else, such as another
/// contract or an error that may pass, is thrown. Nothing on disk changes.
Choice choose(Disk disk, const Lookup& lookup, const Demands& demands, std::size_t threads,
              const Listener& report, const Progress& progress);

}  // namespace stepkeep
