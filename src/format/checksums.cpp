#include "format/checksums.hpp"

#include <openssl/evp.h>

#include <array>

#include "base/fail.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t sha256_bytes = 32;
constexpr std::string_view separator = "  ";

constexpr std::size_t hex_digits(Hash hash) {
  return 2 * (hash == Hash::sha256 ? sha256_bytes : sizeof(xxh3::Hash128));
}

std::string to_hex(xxh3::Hash128 hash) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string text;
  text.reserve(hex_digits(Hash::xxh128));
  for (const auto half : {hash.high, hash.low}) {
    for (unsigned shift = 64; shift > 0; shift -= 4) text += digits[half >> (shift - 4) & 15U];
  }
  return text;
}

void require(bool succeeded) {
  if (!succeeded) fail(ErrorCode::io, "OpenSSL could not compute a SHA-256 digest");
}

/// Fetched once, where `EVP_sha256` would search OpenSSL's tables for every file.
const EVP_MD* algorithm() {
  static const EVP_MD* const fetched = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  return fetched;
}

}  // namespace

Hash hash_of(std::string_view digest) {
  return digest.size() == hex_digits(Hash::sha256) ? Hash::sha256 : Hash::xxh128;
}

std::string_view list_file(Hash hash) {
  return hash == Hash::sha256 ? names::sha256_sums : names::checksums;
}

Hasher::Hasher(Hash hash) : sha256_(nullptr, EVP_MD_CTX_free) {
  if (hash == Hash::xxh128) {
    xxh128_ = std::make_unique<xxh3::State>();
    xxh3::fastest().reset(*xxh128_);
    return;
  }
  sha256_.reset(EVP_MD_CTX_new());
  require(sha256_ && EVP_DigestInit_ex(sha256_.get(), algorithm(), nullptr) == 1);
}

void Hasher::update(std::span<const std::byte> bytes) {
  if (xxh128_) {
    xxh3::fastest().update(*xxh128_, bytes.data(), bytes.size());
  } else {
    require(EVP_DigestUpdate(sha256_.get(), bytes.data(), bytes.size()) == 1);
  }
}

std::string Hasher::finish() {
  if (xxh128_) return to_hex(xxh3::fastest().digest(*xxh128_));
  std::array<unsigned char, sha256_bytes> digest{};
  require(EVP_DigestFinal_ex(sha256_.get(), digest.data(), nullptr) == 1);
  std::string text;
  for (const auto byte : digest) text += hex(byte);
  return text;
}

std::string xxh128(std::span<const std::byte> bytes) {
  return to_hex(xxh3::fastest().hash128(bytes.data(), bytes.size()));
}

std::string digest_text(Hash hash, std::string_view text) {
  Hasher hasher(hash);
  hasher.update(std::as_bytes(std::span(text)));
  return hasher.finish();
}

void require_digest(const std::filesystem::path& file, std::string_view digest,
                    std::string_view recorded) {
  if (digest == recorded) return;
  const auto hash = hash_of(recorded);
  fail(ErrorCode::checksum_mismatch, file, " has the ", hash == Hash::sha256 ? "SHA-256" : "XXH128",
       ' ', digest, ", but ", list_file(hash), " records ", recorded);
}

void FileRecorder::update(std::span<const std::byte> bytes) {
  bytes_ += bytes.size();
  xxh128_.update(bytes);
  if (with_sha256_) sha256_.update(bytes);
}

FileRecord FileRecorder::finish() {
  return {bytes_, xxh128_.finish(), with_sha256_ ? sha256_.finish() : ""};
}

FileRecord record_text(std::string_view text, bool with_sha256) {
  FileRecorder recorder(with_sha256);
  recorder.update(std::as_bytes(std::span(text)));
  return recorder.finish();
}

std::string encode_checksums(const Checksums& checksums) {
  std::string text;
  for (const auto& [file, digest] : checksums) text += cat(digest, separator, file, '\n');
  return text;
}

std::uint64_t line_bytes(Hash hash, std::string_view file) {
  return hex_digits(hash) + separator.size() + file.size() + 1;
}

bool vouches_for(std::string_view list, std::string_view file, std::string_view contents) {
  const auto hash = hash_of(list.substr(0, list.find(' ')));
  return list.find(cat(digest_text(hash, contents), separator, file, '\n')) != std::string::npos;
}

Checksums parse_checksums(std::string_view text, Hash hash, std::string_view source) {
  const auto digits = hex_digits(hash);
  const auto name_starts = digits + separator.size();
  Checksums checksums;
  for (std::size_t number = 1; !text.empty(); ++number) {
    const auto end = text.find('\n');
    const auto line = text.substr(0, end);
    const bool valid = end != std::string_view::npos &&
                       line.find_first_not_of("0123456789abcdef") == digits &&
                       line.substr(digits).starts_with(separator) &&
                       names::is_inner_path(line.substr(name_starts)) &&
                       checksums.emplace(line.substr(name_starts), line.substr(0, digits)).second;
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
