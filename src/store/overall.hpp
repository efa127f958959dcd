#pragma once

// A run as its folder and its mirror hold it together.

#include "store/catalog.hpp"

namespace stepkeep {

/// Whether the entry is in a bucket, and not on disk.
bool is_remote(const Entry& entry);

/// Every fork of either, and every late metric, `local`'s first.
Journal join_journals(const Journal& local, const Journal& remote);

/// The checkpoints of both, under both journals. Of one that both hold, the local copy.
Catalog overall(const Catalog& local, const Catalog& remote);

/// Puts the remote copy of each local candidate right behind it, for a fallback to try next.
void add_spare_copies(History& candidates, const Catalog& remote);

}  // namespace stepkeep
