#pragma once

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <string>

#include "io/s3/client.hpp"

namespace stepkeep::s3 {

/// Whether only a private network can have a host of that name or IPv4 address.
inline bool is_private_host(const std::string& host) {
  if (std::array<std::uint8_t, 4> ip{}; ::inet_pton(AF_INET, host.c_str(), ip.data()) == 1) {
    return ip[0] == 127 || ip[0] == 10 || (ip[0] == 172 && ip[1] / 16 == 1) ||
           (ip[0] == 192 && ip[1] == 168);
  }
  return host.find_first_of(".:[") == std::string::npos ||
         std::ranges::any_of(std::array{".local", ".internal", ".svc"},
                             [&](const char* ending) { return host.ends_with(ending); });
}

/// `host` is the configured endpoint's, and empty if there is none. Only Amazon's digests are
/// believed: SeaweedFS reports the one that it noted at the upload, whatever it stores by now. Any
/// other public store may charge for reading.
inline CopyCheck copy_check_at(const std::string& host) {
  // Amazon's domain also has the names of its customers' machines.
  const bool is_amazons = host.ends_with(".amazonaws.com") || host.ends_with(".amazonaws.com.cn");
  const bool is_s3 = host.starts_with("s3.") || host.starts_with("s3-fips.") ||
                     host.find(".s3.") != std::string::npos;
  if (host.empty() || (is_amazons && is_s3)) return CopyCheck::digest;
  return is_private_host(host) ? CopyCheck::reading : CopyCheck::none;
}

}  // namespace stepkeep::s3
