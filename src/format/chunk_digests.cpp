#include "format/chunk_digests.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>

#include "base/text.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t line_bytes = 2 * sizeof(XXH128_canonical_t) + 1;

/// It names the file's SHA-256, so that the digests never vouch against SHA256SUMS.
std::string first_line(std::string_view sha256) {
  return cat("xxh3-128 ", ChunkDigests::chunk_bytes, ' ', sha256, '\n');
}

std::string line_of(XXH128_hash_t hash) {
  XXH128_canonical_t canonical;
  XXH128_canonicalFromHash(&canonical, hash);
  std::string line;
  for (const auto byte : canonical.digest) line += hex(byte);
  return line + '\n';
}

XXH3_state_t* as_state(const std::shared_ptr<void>& state) {
  return static_cast<XXH3_state_t*>(state.get());
}

}  // namespace

std::optional<ChunkDigests> ChunkDigests::parse(std::string_view text, std::uint64_t file_bytes,
                                                std::string_view sha256) {
  const auto first = first_line(sha256);
  if (!text.starts_with(first) || text.size() != first.size() + count_for(file_bytes) * line_bytes)
    return std::nullopt;
  return ChunkDigests(text.substr(first.size()));
}

bool ChunkDigests::matches(std::size_t chunk, std::span<const std::byte> bytes) const {
  const auto found = line_of(XXH3_128bits(bytes.data(), bytes.size()));
  return lines_.compare(chunk * line_bytes, line_bytes, found) == 0;
}

ChunkHasher::ChunkHasher() : state_(std::make_shared<XXH3_state_t>()) {
  XXH3_128bits_reset(as_state(state_));
}

void ChunkHasher::update(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto count = std::min(bytes.size(), ChunkDigests::chunk_bytes - bytes_in_chunk_);
    XXH3_128bits_update(as_state(state_), bytes.data(), count);
    bytes = bytes.subspan(count);
    bytes_in_chunk_ += count;
    if (bytes_in_chunk_ == ChunkDigests::chunk_bytes) end_chunk();
  }
}

void ChunkHasher::end_chunk() {
  lines_ += line_of(XXH3_128bits_digest(as_state(state_)));
  XXH3_128bits_reset(as_state(state_));
  bytes_in_chunk_ = 0;
}

std::string ChunkHasher::finish(std::string_view sha256) {
  if (bytes_in_chunk_ > 0) end_chunk();
  return first_line(sha256) + lines_;
}

}  // namespace stepkeep
