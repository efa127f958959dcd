#pragma once

#include <chrono>
#include <functional>

#include "store/bucket.hpp"
#include "store/disk.hpp"

namespace stepkeep {

inline double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// The parts of the outside world that tests replace.
struct Environment {
  Disk disk{};
  /// Seconds on a steady clock. Called from any thread.
  std::function<double()> now = steady_seconds;
  std::function<std::unique_ptr<Bucket>(const std::string& address)> open_bucket =
      stepkeep::open_bucket;
};

}  // namespace stepkeep
