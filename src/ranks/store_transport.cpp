#include "ranks/store_transport.hpp"

#include <openssl/evp.h>

#include <cstring>

#include "base/fail.hpp"

namespace stepkeep {
namespace {

std::size_t length_in_base64(std::size_t bytes) { return (bytes + 2) / 3 * 4; }

}  // namespace

void StoreTransport::send(int to_rank, std::span<const std::byte> bytes) {
  std::string text(length_in_base64(bytes.size()), '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(bytes.data()),
                  static_cast<int>(bytes.size()));
  messenger_.send(to_rank, text);
}

void StoreTransport::receive(int from_rank, std::span<std::byte> bytes) {
  const auto text = messenger_.receive(from_rank);
  std::vector<unsigned char> decoded(text.size());
  if (text.size() != length_in_base64(bytes.size()) ||
      EVP_DecodeBlock(decoded.data(), reinterpret_cast<const unsigned char*>(text.data()),
                      static_cast<int>(text.size())) < 0) {
    fail(ErrorCode::io, "the store has changed what rank ", from_rank, " sent");
  }
  std::memcpy(bytes.data(), decoded.data(), bytes.size());
}

}  // namespace stepkeep
