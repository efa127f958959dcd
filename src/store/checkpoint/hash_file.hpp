#pragma once

#include <functional>
#include <string>

#include "base/interrupt.hpp"
#include "format/chunk_digests.hpp"
#include "io/disk.hpp"

namespace stepkeep {

/// The file's SHA-256. `chunks`, if given, gets its bytes too.
std::string hash_file(const InputFile& file, const Progress& progress = {},
                      ChunkHasher* chunks = nullptr);

}  // namespace stepkeep
