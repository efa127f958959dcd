#pragma once

// From what a user calls a checkpoint to its folder. See `Which`.

#include <string>

#include "store/catalog.hpp"

namespace stepkeep {

struct Lookup {
  /// Oldest first, and never empty.
  History candidates;
  /// Whether the newest usable candidate is meant. If not, there is exactly one.
  bool means_latest = false;
};

/// Whether `which` is an existing path, and neither a keyword nor a checkpoint of the run `dir`.
bool means_a_path(Disk disk, const Path& dir, const std::string& which);

/// Whether `path` is a safetensors file, under any name, or an index of such files.
bool is_weights_file(Disk disk, const Path& path);

/// Looks in the run `dir`, whose contents are `catalog`, and then for a path.
/// Throws Error{not_found} or Error{none_usable}.
Lookup look_up(Disk disk, const Path& dir, const Catalog& catalog, const std::string& which,
               const Retention& rules);

/// Looks at a checkpoint, a run folder or a pointer file.
Lookup look_up_path(Disk disk, const Path& path);

/// The one checkpoint that is meant, with no fallback. Throws its `problem`.
Entry without_fallback(const Lookup& lookup);

}  // namespace stepkeep
