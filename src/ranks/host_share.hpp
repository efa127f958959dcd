#pragma once

// Ranks on one host divide its memory and its cores.

#include <string>
#include <vector>

#include "base/parallel.hpp"
#include "ranks/coordinator.hpp"

namespace stepkeep {

struct Host {
  std::string name{};
  std::string cores{};  ///< Those that this process may run on.
};

BOOST_DESCRIBE_STRUCT(Host, (), (name, cores))
BOOST_DESCRIBE_STRUCT(HostShare, (), (of_memory, of_cores))

Host this_host();
/// Both are by rank. Ranks that are pinned to other cores share only the memory.
std::vector<HostShare> shares_of(const std::vector<Host>& hosts);

}  // namespace stepkeep
