#pragma once

// Moves files between a folder and a bucket, in parts side by side, through 128 MiB of memory.

#include <string>
#include <vector>

#include "policy/history.hpp"
#include "store/bucket.hpp"
#include "transfer/hash_file.hpp"

namespace stepkeep {

struct SizedFile {
  std::string name;
  std::uint64_t bytes = 0;
};

/// All but SHA256SUMS, the largest first.
std::vector<SizedFile> files_to_move(const Entry& entry);

/// Never replaces an object. What a failure leaves is for `Remote::clear_unfinished`.
void upload_files(Disk disk, const Path& from, const std::vector<SizedFile>& files, Bucket& bucket,
                  const std::string& folder);

/// Makes every file of `entry` but SHA256SUMS durable in `staged`. Throws damage, naming the
/// object, unless each has its checksum.
void download_files(Bucket& bucket, const Entry& entry, Disk disk, const Path& staged,
                    const Progress& progress);

}  // namespace stepkeep
