#pragma once

// Files that a checkpoint has in common with an earlier one.

#include <functional>

#include "io/disk.hpp"
#include "policy/sharing.hpp"

namespace stepkeep {

/// The file `name` of the first of the `originals`, in the run folder `dir`, that may be shared and
/// has so many `bytes`. Empty if there is none.
Path find_original(Disk disk, const Path& dir, const Originals& originals, const std::string& name,
                   std::uint64_t bytes);

/// As `Disk::create`, for a file that will probably have the bytes of `original`. It becomes a link
/// to that, or the bucket's own copy, if what is stored equals all that is written. At a
/// difference, or where the storage can do neither, it is written as any other. `on_difference`
/// hears if `original` is read for that, and differs or cannot be read.
OutputFile create_like(
    Disk disk, const Path& original, const Path& path, std::uint64_t bytes,
    std::function<void()> on_difference = [] {});

}  // namespace stepkeep
