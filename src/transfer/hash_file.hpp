#pragma once

#include <functional>
#include <string>

#include "store/disk.hpp"

namespace stepkeep {

/// Hears how many more bytes have been read. It may be called from several threads at once.
using Progress = std::function<void(std::size_t bytes)>;

std::string hash_file(const InputFile& file, const Progress& progress = {});

}  // namespace stepkeep
