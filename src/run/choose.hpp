#pragma once

// Picks the checkpoint to load, falling back where that is allowed.

#include "run/context.hpp"
#include "store/repository.hpp"

namespace stepkeep {

/// What a load asks of a checkpoint. Both functions throw if it does not do.
struct Demands {
  Needs needs;
  /// On the main rank, before anything is downloaded or read.
  std::function<void(const Entry&)> check_manifest;
  /// On every rank: verifies and reads.
  std::function<void(const Entry&)> read;
};

/// The main rank proposes each of its `lookup`'s candidates in turn, until all ranks have read one.
/// Damage, bad health and partial saves are reasons to fall back. Anything else, such as another
/// contract or an error that may pass, is thrown. Nothing on disk changes, apart from what is
/// downloaded. Only the main rank's result says what was passed over.
Origin choose(RunContext& run, Repository& repository, const Lookup& lookup,
              const Demands& demands);

inline constexpr std::string_view way_around_lacking =
    "To go on without an item, name it in skip: as an option of restore for one resume, or as "
    "a setting for later saves too. To go on without frozen parameters, set trainable_only";

}  // namespace stepkeep
