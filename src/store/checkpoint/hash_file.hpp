#pragma once

#include <string>
#include <vector>

#include "base/interrupt.hpp"
#include "format/chunk_digests.hpp"
#include "io/disk.hpp"

namespace stepkeep {

FileRecord record_file(const InputFile& file, bool with_sha256);

/// Reads the file once, and throws Error{checksum_mismatch} unless it has each of the `recorded`
/// digests. `chunks`, if given, gets its bytes too.
void require_digests(const InputFile& file, const std::vector<std::string>& recorded,
                     const Progress& progress = {}, ChunkHasher* chunks = nullptr);

}  // namespace stepkeep
