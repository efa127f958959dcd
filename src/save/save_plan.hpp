#pragma once

#include "ranks/assignments.hpp"
#include "ranks/host_share.hpp"
#include "ranks/replicas.hpp"
#include "ranks/variants.hpp"
#include "save/save_target.hpp"

namespace stepkeep {

/// What a rank that wants to save tells the main rank.
struct SaveRequest {
  bool is_unfinished = false;
  Holdings holdings{};
  Host host{};
  Samples samples{};                      ///< Until one save has found the replicas equal.
  std::optional<Assignments> presumed{};  ///< Those by which it has already taken its snapshot.
  OwnDigestsByItem own{};
  bool has_unchanged_tensors = false;
};

/// The main rank's answer.
struct SaveOrders {
  bool is_unfinished = false;  ///< On some rank.
  /// Ranks have gone ahead with a save that cannot be made so. The main rank asks for another.
  bool must_retry = false;
  SaveTarget::Place place{};
  std::size_t lanes = 1;
  bool has_writers = false;
  bool wants_outlines = false;
  Assignments assignments{};
  HostShare host_share{};
  OwnDigestsByItem firsts{};  ///< Of the items of which this rank writes a variant.
  Originals originals{};
};

/// What one rank writes in one save, and where. Once that is committed, the next save starts from
/// this plan. All ranks have such a plan, or none has.
struct SavePlan {
  Manifest manifest{};
  bool has_writers = false;
  double began = 0;
  Round round{"a save"};
  SaveRequest request{};
  SaveOrders orders{};
  Path destination{};            ///< As far as it is known before the snapshot.
  std::string why_called_off{};  ///< Set once the save is written, if it is not published.
  // On the main rank.
  std::string layout{};  ///< A digest of all ranks' slices.
  SliceIndexes slice_indexes{};

  [[nodiscard]] Step step() const { return manifest.step; }
};

}  // namespace stepkeep
