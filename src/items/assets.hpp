#pragma once

#include <string>

#include "io/disk.hpp"
#include "stepkeep/checkpointer.hpp"

namespace stepkeep {

/// A writer that copies the file or folder `source` into `assets/<name>/`, following links.
/// Throws at once if `source` cannot be stored, or holds the run folder `dir`.
FileWriter asset_copier(Disk disk, const std::string& name, const Path& source, const Path& dir);

}  // namespace stepkeep
