#pragma once

#include <atomic>
#include <cstdint>
#include <set>
#include <thread>
#include <vector>

#include "base/fail.hpp"

namespace stepkeep {

/// Holds SIGTERM and SIGINT back until the step is saved, and then lets them take their usual
/// course. Launchers repeat signals, so only a second SIGINT, a second or more later, acts at once.
///
/// A signal also passes if no save has been under way for the longer of 10 s and three steps: the
/// trainer may be waiting for a dead rank. With several of these objects, it passes once all agree.
class SignalDelay {
 public:
  SignalDelay() = default;
  ~SignalDelay() { end(); }
  SignalDelay(const SignalDelay&) = delete;
  SignalDelay& operator=(const SignalDelay&) = delete;

  // For the trainer's thread.

  /// The handler that `number` has now, or at the next `begin`, is a runtime's and not the
  /// program's.
  void allow_handler(int number);
  /// Takes those of the two signals for which the program has no handler.
  void begin();
  /// Times the step, and delays signals again if they were let through, or if a library has
  /// swapped a handler in and the default back.
  void step_ended();
  /// Lets a delayed signal act now, and later ones at once until the next step's end.
  void release();
  /// Puts the handlers back, and lets a delayed signal act.
  void end();

  // For any thread.

  [[nodiscard]] bool is_pending() const;
  /// No signal passes for lack of time while the result lives.
  [[nodiscard]] auto hold() {
    ++holds_;
    return OnExit([this] { --holds_; });
  }

 private:
  void delay();
  void watch(const std::stop_token& stop);

  std::set<int> runtime_handlers_;
  double began_ = 0;
  double next_look_ = 0;  ///< At the handlers.
  std::int64_t steps_ = 0;

  std::vector<int> taken_;  ///< Unchanged from `begin` to `end`.
  std::atomic<bool> is_delaying_ = false;
  std::atomic<double> seconds_per_step_ = 0;
  std::atomic<int> holds_ = 0;
  std::jthread watcher_;
};

}  // namespace stepkeep
