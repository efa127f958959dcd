#pragma once

// Digests of whole files, and the lists of them that `xxhsum -c` and `sha256sum -c` read.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "format/xxh3/functions.hpp"

struct evp_md_ctx_st;

namespace stepkeep {

enum class Hash : std::uint8_t { xxh128, sha256 };

/// Which has made `digest`, by its length.
Hash hash_of(std::string_view digest);
/// The name of the file that lists such digests.
std::string_view list_file(Hash hash);

class Hasher {
 public:
  explicit Hasher(Hash hash);
  void update(std::span<const std::byte> bytes);
  /// The digest in lower-case hex. Ends the object's use.
  std::string finish();

 private:
  std::unique_ptr<xxh3::State> xxh128_;
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> sha256_;
};

std::string xxh128(std::span<const std::byte> bytes);
std::string digest_text(Hash hash, std::string_view text);
inline std::string sha256(std::string_view text) { return digest_text(Hash::sha256, text); }
/// Its first 16 digits, which are enough to tell texts apart.
inline std::string short_digest(std::string_view text) { return sha256(text).substr(0, 16); }

/// Throws Error{checksum_mismatch} unless the digest of `file` is the recorded one.
void require_digest(const std::filesystem::path& file, std::string_view digest,
                    std::string_view recorded);

/// What a checkpoint records of a file that has been written for it.
struct FileRecord {
  std::uint64_t bytes = 0;
  std::string xxh128{};
  std::string sha256{};  ///< Empty unless the checkpoint gets SHA256SUMS.
};

class FileRecorder {
 public:
  explicit FileRecorder(bool with_sha256) : with_sha256_(with_sha256) {}
  void update(std::span<const std::byte> bytes);
  /// Ends the object's use.
  FileRecord finish();

 private:
  bool with_sha256_;
  std::uint64_t bytes_ = 0;
  Hasher xxh128_{Hash::xxh128};
  Hasher sha256_{Hash::sha256};
};

FileRecord record_text(std::string_view text, bool with_sha256);

/// From a file's path inside a checkpoint to its digest. All are by one hash.
using Checksums = std::map<std::string, std::string, std::less<>>;

/// The name of the file for `checksums`, which are not empty.
inline std::string_view list_file(const Checksums& checksums) {
  return list_file(hash_of(checksums.begin()->second));
}
std::string encode_checksums(const Checksums& checksums);
/// The length of the line that lists `file`.
std::uint64_t line_bytes(Hash hash, std::string_view file);
/// Whether `list` has a line for `file`, and gives it the digest of `contents`.
bool vouches_for(std::string_view list, std::string_view file, std::string_view contents);
/// Accepts only what `encode_checksums` writes, so that any changed bit is noticed.
/// Throws Error{malformed}.
Checksums parse_checksums(std::string_view text, Hash hash, std::string_view source);

}  // namespace stepkeep
