#include "store/checkpoint/hash_file.hpp"

#include <algorithm>
#include <vector>

#include "format/checksums.hpp"

namespace stepkeep {

std::string hash_file(const InputFile& file, const Progress& progress, ChunkHasher* chunks) {
  constexpr std::uint64_t block_bytes = 256 << 10;  // Still in the core's cache when it is hashed.
  std::vector<std::byte> block;
  Sha256 hash;
  for (std::uint64_t offset = 0; offset < file.size(); offset += block_bytes) {
    block.resize(std::min(block_bytes, file.size() - offset));
    file.read(offset, block);
    hash.update(block);
    if (chunks != nullptr) chunks->update(block);
    if (progress) progress(block.size());
  }
  return hash.finish();
}

}  // namespace stepkeep
