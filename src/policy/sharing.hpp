#pragma once

// Which checkpoints may share files. The two newest whole ones never do, so that one damaged file
// cannot cost both.

#include <string>
#include <vector>

#include "policy/history.hpp"

namespace stepkeep {

/// Where a new checkpoint may find its unchanged files. The names are of folders.
struct Originals {
  std::vector<std::string> folders{};  ///< The likeliest first.
  std::string kept_apart{};            ///< Nothing that this one has is shared. May be empty.
};

/// For a checkpoint that is about to join `history`, which `rules` then prune.
Originals originals_for(History history, const Entry& save, const Retention& rules);

/// For one `file` of a checkpoint that is being copied into `history`, where it takes the place of
/// any of its name. They all record the same digest for it.
Originals originals_for_copy(const History& history, const Entry& copy, const std::string& file);

/// Of the entries that are not `dropped`, the newest first. There may be fewer.
std::vector<const Entry*> two_newest_whole(const History& history,
                                           const std::vector<const Entry*>& dropped);

}  // namespace stepkeep
