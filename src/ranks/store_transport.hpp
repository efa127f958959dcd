#pragma once

#include "ranks/messenger.hpp"

namespace stepkeep {

/// Moves bytes through the ranks' store, as base64. That is too slow for every save, and will do
/// for a resume in a program that has given no transport.
class StoreTransport final : public Transport {
 public:
  explicit StoreTransport(Messenger& messenger) : messenger_(messenger) {}

  void send(int to_rank, std::span<const std::byte> bytes) override;
  void receive(int from_rank, std::span<std::byte> bytes) override;

 private:
  Messenger& messenger_;
};

}  // namespace stepkeep
