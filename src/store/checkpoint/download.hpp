#pragma once

#include "store/checkpoint/hash_file.hpp"
#include "store/checkpoint/tensor_files.hpp"

namespace stepkeep {

/// Copies of the files in memory, fetched in ranges side by side. Each frees its own.
std::vector<SharedFile> download(const std::vector<SharedFile>& files, const Progress& progress);

}  // namespace stepkeep
