#pragma once

// Picks the checkpoint to restore, falling back where that is allowed.

#include <map>
#include <string>

#include "environment.hpp"
#include "policy/contract.hpp"
#include "ranks/team.hpp"
#include "run/lineage.hpp"
#include "stepkeep/event.hpp"
#include "stepkeep/stateful.hpp"
#include "store/lookup.hpp"
#include "transfer/hash_file.hpp"

namespace stepkeep {

struct Demands {
  Needs needs;
  Contract contract;
  std::map<std::string, Sharing> sharing;  ///< Of each needed item.
};

struct Choice {
  Origin origin;  ///< Only the main rank's says what was passed over.
  /// This rank's part of each needed item, verified. Items that are left behind have none.
  std::map<std::string, State> saved;
};

struct ChoiceTools {
  const Settings& settings;
  Disk disk;
  Team& team;
  Listener report;
  Progress progress;
  std::function<Entry(const Entry& remote)> fetch;  ///< From the mirror into the run folder.
};

/// The main rank proposes each of its `lookup`'s candidates in turn, and all ranks verify a share
/// of it. Damage, bad health and missing items are reasons to fall back. Anything else, such as
/// another contract or an error that may pass, is thrown. Nothing on disk changes, apart from what
/// is fetched.
Choice choose(const Lookup& lookup, const Demands& demands, const ChoiceTools& tools);

}  // namespace stepkeep
