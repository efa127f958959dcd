#pragma once

#include <openssl/sha.h>

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

/// The SHA-256 of `size` bytes, in hex.
inline std::string sha256(const void* data, std::size_t size) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(static_cast<const unsigned char*>(data), size, digest.data());
  std::string hex;
  for (const auto byte : digest) hex += {digits[byte / 16], digits[byte % 16]};
  return hex;
}
