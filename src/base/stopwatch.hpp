#pragma once

#include <mutex>
#include <utility>

#include "base/clock.hpp"
#include "base/fail.hpp"

namespace stepkeep {

/// Adds up the time spent in some scopes, which may nest. Safe from any thread.
class Stopwatch {
 public:
  /// It runs for as long as the result lives.
  [[nodiscard]] auto run() {
    advance(1);
    return OnExit([this] { advance(-1); });
  }

  /// The seconds for which it has run since the last call, also if it is still running.
  double take() {
    advance(0);
    const std::scoped_lock guard(mutex_);
    return std::exchange(seconds_, 0);
  }

 private:
  void advance(int new_scopes) {
    const std::scoped_lock guard(mutex_);
    const auto now = steady_seconds();
    if (scopes_ > 0) seconds_ += now - since_;
    since_ = now;
    scopes_ += new_scopes;
  }

  std::mutex mutex_;
  int scopes_ = 0;
  double since_ = 0;
  double seconds_ = 0;
};

}  // namespace stepkeep
