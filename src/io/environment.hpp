#pragma once

#include <functional>

#include "base/clock.hpp"
#include "io/bucket.hpp"
#include "io/disk.hpp"

namespace stepkeep {

/// The parts of the outside world that tests replace.
struct Environment {
  Disk disk{};
  /// Seconds on a steady clock. Called from any thread.
  std::function<double()> now = steady_seconds;
  std::function<std::unique_ptr<Bucket>(const std::string& address)> open_bucket =
      stepkeep::open_bucket;
};

}  // namespace stepkeep
