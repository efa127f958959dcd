#pragma once

// SHA-256, and the SHA256SUMS file that `sha256sum -c` reads.

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace stepkeep {

class Sha256 {
 public:
  Sha256();
  void update(std::span<const std::byte> bytes);
  /// The digest in lower-case hex. Ends the object's use.
  std::string finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

std::string sha256(std::string_view text);
/// Its first 16 digits, which are enough to tell texts apart.
inline std::string short_digest(std::string_view text) { return sha256(text).substr(0, 16); }

/// Throws Error{checksum_mismatch} unless the digest of `file` is the one that SHA256SUMS records.
void require_digest(const std::filesystem::path& file, std::string_view digest,
                    std::string_view recorded);

/// From a file's path inside a checkpoint to its digest.
using Checksums = std::map<std::string, std::string, std::less<>>;

std::string encode_checksums(const Checksums& checksums);
/// Accepts only what `encode_checksums` writes, so that any changed bit is noticed.
/// Throws Error{malformed}.
Checksums parse_checksums(std::string_view text, std::string_view source);

}  // namespace stepkeep
