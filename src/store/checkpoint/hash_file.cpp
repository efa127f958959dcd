#include "store/checkpoint/hash_file.hpp"

#include <algorithm>

namespace stepkeep {
namespace {

void read_in_blocks(const InputFile& file, const auto& take) {
  constexpr std::uint64_t block_bytes = 256 << 10;  // Still in the core's cache when it is hashed.
  std::vector<std::byte> block;
  for (std::uint64_t offset = 0; offset < file.size(); offset += block_bytes) {
    block.resize(std::min(block_bytes, file.size() - offset));
    file.read(offset, block);
    take(std::span<const std::byte>(block));
  }
}

}  // namespace

FileRecord record_file(const InputFile& file, bool with_sha256) {
  FileRecorder recorder(with_sha256);
  read_in_blocks(file, [&](auto block) { recorder.update(block); });
  return recorder.finish();
}

void require_digests(const InputFile& file, const std::vector<std::string>& recorded,
                     const Progress& progress, ChunkHasher* chunks) {
  std::vector<Hasher> hashers;
  hashers.reserve(recorded.size());
  for (const auto& digest : recorded) hashers.emplace_back(hash_of(digest));
  read_in_blocks(file, [&](auto block) {
    for (auto& hasher : hashers) hasher.update(block);
    if (chunks != nullptr) chunks->update(block);
    if (progress) progress(block.size());
  });
  for (std::size_t i = 0; i < recorded.size(); ++i)
    require_digest(file.path(), hashers[i].finish(), recorded[i]);
}

}  // namespace stepkeep
