#include "base/parallel.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace stepkeep {

std::size_t thread_count(std::optional<std::int64_t> setting, const HostShare& share) {
  if (setting) return static_cast<std::size_t>(*setting);
  constexpr std::size_t most = 16;  // Memory and disks are saturated by then.
  cpu_set_t allowed{};
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return most;  // Over 1024 cores.
  return std::clamp<std::size_t>(CPU_COUNT(&allowed) / share.of_cores, 1, most);
}

void parallel_for(std::size_t count, std::size_t threads,
                  const std::function<void(std::size_t)>& task) {
  std::atomic<std::size_t> next = 0;
  std::atomic_flag failed;
  std::exception_ptr first_failure;
  const auto work = [&] {
    try {
      for (auto index = next++; index < count; index = next++) task(index);
    } catch (...) {
      next = count;
      if (!failed.test_and_set()) first_failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> helpers;
    while (helpers.size() + 1 < std::min(threads, count)) helpers.emplace_back(work);
    work();
  }
  if (first_failure) std::rethrow_exception(first_failure);
}

}  // namespace stepkeep
