#include "ranks/host_share.hpp"

#include <sched.h>
#include <sys/utsname.h>

#include <map>

#include "format/checksums.hpp"

namespace stepkeep {

Host this_host() {
  utsname system{};
  cpu_set_t allowed{};
  ::uname(&system);
  ::sched_getaffinity(0, sizeof allowed, &allowed);
  return {.name = short_digest(system.nodename),
          .cores = short_digest({reinterpret_cast<const char*>(&allowed), sizeof allowed})};
}

std::vector<HostShare> shares_of(const std::vector<Host>& hosts) {
  std::map<std::string, std::size_t> on_host;
  std::map<std::pair<std::string, std::string>, std::size_t> on_cores;
  for (const auto& [name, cores] : hosts) {
    ++on_host[name];
    ++on_cores[{name, cores}];
  }
  std::vector<HostShare> shares;
  shares.reserve(hosts.size());
  for (const auto& [name, cores] : hosts)
    shares.push_back({on_host[name], on_cores[{name, cores}]});
  return shares;
}

}  // namespace stepkeep
