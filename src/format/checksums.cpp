#include "format/checksums.hpp"

#include <openssl/evp.h>

#include <array>

#include "base/fail.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t digest_bytes = 32;
constexpr std::size_t hex_digits = 2 * digest_bytes;
constexpr std::string_view separator = "  ";

void require(bool succeeded) {
  if (!succeeded) fail(ErrorCode::io, "OpenSSL could not compute a SHA-256 digest");
}

/// Fetched once, where `EVP_sha256` would search OpenSSL's tables for every file.
const EVP_MD* algorithm() {
  static const EVP_MD* const fetched = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  return fetched;
}

}  // namespace

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  require(context_ && EVP_DigestInit_ex(context_.get(), algorithm(), nullptr) == 1);
}

void Sha256::update(std::span<const std::byte> bytes) {
  require(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
}

std::string Sha256::finish() {
  std::array<unsigned char, digest_bytes> digest{};
  require(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr) == 1);
  std::string text;
  for (const auto byte : digest) text += hex(byte);
  return text;
}

std::string sha256(std::string_view text) {
  Sha256 hash;
  hash.update(std::as_bytes(std::span(text)));
  return hash.finish();
}

void require_digest(const std::filesystem::path& file, std::string_view digest,
                    std::string_view recorded) {
  if (digest == recorded) return;
  fail(ErrorCode::checksum_mismatch, file, " has the SHA-256 ", digest, ", but ", names::checksums,
       " records ", recorded);
}

std::string encode_checksums(const Checksums& checksums) {
  std::string text;
  for (const auto& [file, digest] : checksums) text += cat(digest, separator, file, '\n');
  return text;
}

Checksums parse_checksums(std::string_view text, std::string_view source) {
  constexpr auto name_starts = hex_digits + separator.size();
  Checksums checksums;
  for (std::size_t number = 1; !text.empty(); ++number) {
    const auto end = text.find('\n');
    const auto line = text.substr(0, end);
    const bool valid =
        end != std::string_view::npos && line.find_first_not_of("0123456789abcdef") == hex_digits &&
        line.substr(hex_digits).starts_with(separator) &&
        names::is_inner_path(line.substr(name_starts)) &&
        checksums.emplace(line.substr(name_starts), line.substr(0, hex_digits)).second;
    if (!valid) {
      fail(ErrorCode::malformed, source, ", line ", number,
           ": expected a digest, two spaces and a new file inside the checkpoint, found ",
           quote(line));
    }
    text.remove_prefix(end + 1);
  }
  return checksums;
}

}  // namespace stepkeep
