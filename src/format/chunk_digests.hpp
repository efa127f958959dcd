#pragma once

// Fast digests (XXH3-128) of each chunk of a tensor file, kept in a file beside it.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "format/checksums.hpp"

namespace stepkeep {

class ChunkDigests {
 public:
  static constexpr std::size_t chunk_bytes = std::size_t{128} << 10U;

  static std::size_t count_for(std::uint64_t file_bytes) {
    return (file_bytes + chunk_bytes - 1) / chunk_bytes;
  }
  /// Empty unless `text` was made for a file of that size and digest.
  static std::optional<ChunkDigests> parse(std::string_view text, std::uint64_t file_bytes,
                                           std::string_view file_digest);

  [[nodiscard]] bool matches(std::size_t chunk, std::span<const std::byte> bytes) const;

 private:
  explicit ChunkDigests(std::string_view lines) : lines_(lines) {}

  std::string lines_;
};

/// Makes the text that `ChunkDigests::parse` takes, from a file's bytes in pieces of any size.
class ChunkHasher {
 public:
  void update(std::span<const std::byte> bytes);
  /// Ends the object's use.
  std::string finish(std::string_view file_digest);

 private:
  void end_chunk();

  Hasher chunk_{Hash::xxh128};
  std::size_t bytes_in_chunk_ = 0;
  std::string lines_;
};

}  // namespace stepkeep
