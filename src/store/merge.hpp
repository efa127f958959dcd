#pragma once

// One history from what the run folder and the mirror hold. Nothing here does I/O.

#include "store/catalog.hpp"

namespace stepkeep {

/// The checkpoints of both, under both journals. Of one that both hold, it takes the folder's copy.
///
/// A rollback that the mirror has not heard of was made without knowing what the mirror holds. It
/// holds against all of that, through one more entry in the result's journal.
Catalog merge(const Catalog& folder, Catalog mirror);

/// A rollback to `target`, which abandons everything in `catalog` that is ahead of it.
Rollback rollback_to(const Catalog& catalog, const Entry& target);

/// The highest generation so far.
std::int64_t generation_of(const Catalog& catalog);

/// The ids of the runs of all its checkpoints, live or not.
std::set<std::string> runs_in(const Catalog& catalog);

/// How `Journal::passed_over` names a copy in the mirror.
std::string passed_over_key(const Entry& copy);
/// Makes those live checkpoints abandoned ones.
void move_passed_over(Catalog& mirror, const std::set<std::string>& keys);

/// What `Manifest::mirror` holds for that setting.
std::string mirror_digest(const std::string& address);

/// For a folder and a mirror with no run in common: whether the folder holds an earlier attempt at
/// the mirror's job, which died before its first upload and was started afresh on another host.
bool is_earlier_attempt(const History& folder, const History& mirror, const std::string& address);

}  // namespace stepkeep
