#include "base/signals.hpp"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

#include "base/fail.hpp"

namespace stepkeep {
namespace {

struct Named {
  std::string_view name;
  int number;
};

constexpr auto stop_signals = std::to_array<Named>({{"term", SIGTERM},
                                                    {"int", SIGINT},
                                                    {"hup", SIGHUP},
                                                    {"quit", SIGQUIT},
                                                    {"usr1", SIGUSR1},
                                                    {"usr2", SIGUSR2},
                                                    {"alrm", SIGALRM},
                                                    {"xcpu", SIGXCPU}});

struct Slot {
  std::atomic<unsigned> arrivals = 0;
  int watchers = 0;
  struct sigaction earlier{};
};

std::mutex slots_mutex;
std::array<Slot, NSIG> slots;

void count_arrival(int number) { ++slots[number].arrivals; }

/// A worker that ignored SIGTERM would hang the parent that waits for it.
void put_back_in_child() {
  for (const auto& signal : stop_signals) {
    auto& slot = slots.at(signal.number);
    if (slot.watchers > 0) ::sigaction(signal.number, &slot.earlier, nullptr);
    slot.watchers = 0;
  }
  slots_mutex.unlock();
}

}  // namespace

int signal_number(const std::string& name) {
  auto typed = lowercase(name);
  if (typed.starts_with("sig")) typed.erase(0, 3);
  for (const auto& signal : stop_signals) {
    if (typed == signal.name || typed == cat(signal.number)) return signal.number;
  }
  fail(ErrorCode::invalid_setting, "signals = ", quote(name),
       ": expected SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM or SIGXCPU");
}

SignalWatch::SignalWatch(const std::vector<std::string>& names) {
  [[maybe_unused]] static const int registered =
      ::pthread_atfork([] { slots_mutex.lock(); }, [] { slots_mutex.unlock(); }, put_back_in_child);
  const std::scoped_lock guard(slots_mutex);
  for (const auto& name : names) {
    const int number = signal_number(name);
    auto& slot = slots.at(number);
    if (!arrivals_at_start_.emplace(number, slot.arrivals).second || slot.watchers++ > 0) continue;
    struct sigaction action{};
    action.sa_handler = count_arrival;
    action.sa_flags = SA_RESTART | SA_ONSTACK;  // Go's runtime demands the latter.
    ::sigaction(number, &action, &slot.earlier);
  }
}

SignalWatch::~SignalWatch() {
  const std::scoped_lock guard(slots_mutex);
  for (const auto& [number, arrivals] : arrivals_at_start_) {
    if (--slots[number].watchers == 0) ::sigaction(number, &slots[number].earlier, nullptr);
  }
}

bool SignalWatch::received() const {
  return std::ranges::any_of(arrivals_at_start_, [](const auto& watched) {
    return slots[watched.first].arrivals != watched.second;
  });
}

}  // namespace stepkeep
