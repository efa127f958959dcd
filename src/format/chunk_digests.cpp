#include "format/chunk_digests.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t chunk_line_bytes = 2 * sizeof(xxh3::Hash128) + 1;

/// It names the file's digest, so that the chunks' never vouch against the checkpoint's list.
std::string first_line(std::string_view file_digest) {
  return cat("xxh3-128 ", ChunkDigests::chunk_bytes, ' ', file_digest, '\n');
}

}  // namespace

std::optional<ChunkDigests> ChunkDigests::parse(std::string_view text, std::uint64_t file_bytes,
                                                std::string_view file_digest) {
  const auto first = first_line(file_digest);
  if (!text.starts_with(first) ||
      text.size() != first.size() + count_for(file_bytes) * chunk_line_bytes)
    return std::nullopt;
  return ChunkDigests(text.substr(first.size()));
}

bool ChunkDigests::matches(std::size_t chunk, std::span<const std::byte> bytes) const {
  return lines_.compare(chunk * chunk_line_bytes, chunk_line_bytes, xxh128(bytes) + '\n') == 0;
}

void ChunkHasher::update(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto count = std::min(bytes.size(), ChunkDigests::chunk_bytes - bytes_in_chunk_);
    chunk_.update(bytes.first(count));
    bytes = bytes.subspan(count);
    bytes_in_chunk_ += count;
    if (bytes_in_chunk_ == ChunkDigests::chunk_bytes) end_chunk();
  }
}

void ChunkHasher::end_chunk() {
  lines_ += std::exchange(chunk_, Hasher(Hash::xxh128)).finish() + '\n';
  bytes_in_chunk_ = 0;
}

std::string ChunkHasher::finish(std::string_view file_digest) {
  if (bytes_in_chunk_ > 0) end_chunk();
  return first_line(file_digest) + lines_;
}

}  // namespace stepkeep
