#pragma once

#include "transfer/hash_file.hpp"
#include "transfer/tensor_files.hpp"

namespace stepkeep {

/// Copies of the files in memory, fetched in ranges side by side. Each frees its own.
std::vector<SharedFile> download(const std::vector<SharedFile>& files, const Progress& progress);

}  // namespace stepkeep
