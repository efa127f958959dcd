#include "base/signal_delay.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <mutex>

#include "base/clock.hpp"

namespace stepkeep {
namespace {

constexpr std::array delayed_signals{SIGTERM, SIGINT};

/// What the whole process knows of one signal.
struct DelayedSignal {
  std::atomic<double> arrival = 0;  ///< 0 unless it is being delayed.
  std::atomic<int> delayers = 0;    ///< The objects that would not let it pass now.
  int takers = 0;
  struct sigaction usual{};
};

std::mutex takers_mutex;
std::array<DelayedSignal, NSIG> delayed;

void take_usual_course(int number, siginfo_t* info, void* context) {
  const auto& usual = delayed[number].usual;
  if (usual.sa_handler == SIG_DFL) {
    ::sigaction(number, &usual, nullptr);
    ::raise(number);  // It is blocked until this handler returns.
  } else if ((usual.sa_flags & SA_SIGINFO) != 0) {
    usual.sa_sigaction(number, info, context);
  } else {
    usual.sa_handler(number);
  }
}

void delay_arrival(int number, siginfo_t* info, void* context) {
  auto& signal = delayed[number];
  const auto now = steady_seconds();
  double first = 0;
  const bool is_repeat = !signal.arrival.compare_exchange_strong(first, now);
  const bool is_insisted_on = is_repeat && number == SIGINT && now - first >= 1;
  // `release` may be running too. Whichever of the two clears the arrival delivers it.
  if ((signal.delayers == 0 || is_insisted_on) && signal.arrival.exchange(0) != 0)
    take_usual_course(number, info, context);
}

struct sigaction action_for(int number) {
  struct sigaction action{};
  ::sigaction(number, nullptr, &action);
  return action;
}

/// A forked child has no step to save.
void stop_delaying_in_child() {
  for (const int number : delayed_signals) {
    auto& signal = delayed.at(number);
    if (action_for(number).sa_sigaction == delay_arrival)
      ::sigaction(number, &signal.usual, nullptr);
    signal.arrival = signal.delayers = signal.takers = 0;
  }
  takers_mutex.unlock();
}

/// Installs `delay_arrival`, unless the program has a handler. Needs `takers_mutex`.
bool install_delay(int number, bool has_runtime_handler) {
  const auto found = action_for(number);
  if (found.sa_sigaction == delay_arrival) return true;
  const bool is_default = found.sa_handler == SIG_DFL;
  if (found.sa_handler == SIG_IGN || (!is_default && !has_runtime_handler)) return false;
  delayed.at(number).usual = found;
  struct sigaction action{};
  action.sa_sigaction = delay_arrival;
  // A runtime counts on its handler to interrupt system calls. Go's demands SA_ONSTACK.
  action.sa_flags =
      SA_SIGINFO | SA_ONSTACK | (is_default ? SA_RESTART : found.sa_flags & SA_RESTART);
  ::sigaction(number, &action, nullptr);
  return true;
}

bool take_signal(int number, bool has_runtime_handler) {
  const std::scoped_lock guard(takers_mutex);
  if (!install_delay(number, has_runtime_handler)) return false;
  ++delayed.at(number).takers;
  return true;
}

/// A handler that the program has installed meanwhile stays.
void give_signal_back(int number) {
  const std::scoped_lock guard(takers_mutex);
  auto& signal = delayed.at(number);
  if (--signal.takers == 0 && action_for(number).sa_sigaction == delay_arrival)
    ::sigaction(number, &signal.usual, nullptr);
}

}  // namespace

void SignalDelay::allow_handler(int number) {
  const std::scoped_lock guard(takers_mutex);
  if (std::ranges::count(taken_, number) > 0) install_delay(number, true);
  if (taken_.empty()) runtime_handlers_.insert(number);
}

void SignalDelay::begin() {
  [[maybe_unused]] static const int registered = ::pthread_atfork(
      [] { takers_mutex.lock(); }, [] { takers_mutex.unlock(); }, stop_delaying_in_child);
  for (const int number : delayed_signals) {
    if (take_signal(number, runtime_handlers_.contains(number))) taken_.push_back(number);
  }
  if (taken_.empty()) return;
  began_ = steady_seconds();
  seconds_per_step_ = 0;
  steps_ = 0;
  delay();
  watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

void SignalDelay::delay() {
  if (is_delaying_ || is_delaying_.exchange(true)) return;
  for (const int number : taken_) ++delayed.at(number).delayers;
}

void SignalDelay::step_ended() {
  if (taken_.empty()) return;
  const auto now = steady_seconds();
  seconds_per_step_ = (now - began_) / static_cast<double>(++steps_);
  delay();
  if (now < next_look_) return;
  next_look_ = now + 1e-3;  // Spares the fastest loops a system call at each step.
  const std::scoped_lock guard(takers_mutex);
  for (const int number : taken_) install_delay(number, false);
}

void SignalDelay::release() {
  if (!is_delaying_.exchange(false)) return;
  for (const int number : taken_) {
    auto& signal = delayed.at(number);
    // To the process, so that a main thread which is blocked in a system call wakes up.
    if (--signal.delayers == 0 && signal.arrival.exchange(0) != 0) ::kill(::getpid(), number);
  }
}

void SignalDelay::end() {
  watcher_ = {};
  runtime_handlers_.clear();
  for (const int number : taken_) give_signal_back(number);
  release();
  taken_.clear();
}

bool SignalDelay::is_pending() const {
  return is_delaying_ &&
         std::ranges::any_of(taken_, [](int number) { return delayed.at(number).arrival != 0; });
}

void SignalDelay::watch(const std::stop_token& stop) {
  constexpr double least_patience_seconds = 10;
  constexpr std::chrono::milliseconds tick{200};
  auto waiting_since = steady_seconds();
  while (sleep_for(tick, stop)) {
    const auto now = steady_seconds();
    if (!is_pending() || holds_ > 0) waiting_since = now;
    if (now - waiting_since > std::max(least_patience_seconds, 3 * seconds_per_step_)) release();
  }
}

}  // namespace stepkeep
