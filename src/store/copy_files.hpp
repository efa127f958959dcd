#pragma once

#include <string>
#include <vector>

#include "store/tier.hpp"

namespace stepkeep {

struct FileToCopy {
  std::string name;
  std::uint64_t bytes = 0;
  std::string sha256;
};

/// All but SHA256SUMS, which publishing writes. The largest comes first.
std::vector<FileToCopy> files_to_copy(const Entry& entry);

/// Copies files from the checkpoint `from` into the staged folder `to`, in parts side by side,
/// through 128 MiB of memory. It verifies them on the way: a damaged file is never completed, and
/// its damage is thrown.
void copy_files(const std::vector<FileToCopy>& files, Tier& source, const Path& from, Tier& target,
                const Path& to);

}  // namespace stepkeep
