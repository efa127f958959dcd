#pragma once

#include <exception>

#include "format/manifest.hpp"
#include "items/items.hpp"
#include "ranks/variants.hpp"

namespace stepkeep {

/// What one rank has captured for a save.
struct SaveJob {
  Manifest manifest{};  ///< Without its identity, lineage, items and files.
  std::vector<CapturedItem> items{};
  std::vector<Items::Writer> writers{};
  bool is_unfinished = false;  ///< A callback has failed in this step, so no rank saves it.
  bool is_periodic = false;    ///< A trigger has fired, so a refusal may come after the call.
  bool prunes = true;
  bool overlaps = false;  ///< The deferred tensors stay unchanged until `Overlap::end`.
  /// Why the capture has failed. The job still goes to the planning, where every rank throws this.
  std::exception_ptr failure{};
  OwnState own{};  ///< The planning takes it from `items`, if there are several ranks.
  /// Null, unless these are still to be checked. The save is called off if they have changed.
  std::shared_ptr<const LeftOutWeights> frozen{};
  /// Runs on the main rank's home thread after the commit, with the home's history.
  std::function<void(const History&)> after_commit{};
};

}  // namespace stepkeep
