#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace stepkeep::test {

/// A store's server on a free port. Left to itself, it would listen on every interface.
inline c10::intrusive_ptr<c10d::TCPStore> serve_on_loopback() {
  sockaddr_in place{};
  place.sin_family = AF_INET;
  place.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* address = reinterpret_cast<sockaddr*>(&place);
  socklen_t length = sizeof place;
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (listener < 0 || bind(listener, address, length) != 0 ||
      getsockname(listener, address, &length) != 0) {
    throw std::system_error(errno, std::generic_category(), "binding to loopback");
  }
  return c10::make_intrusive<c10d::TCPStore>("127.0.0.1",
                                             c10d::TCPStoreOptions{.port = ntohs(place.sin_port),
                                                                   .isServer = true,
                                                                   .waitWorkers = false,
                                                                   .masterListenFd = listener});
}

}  // namespace stepkeep::test
