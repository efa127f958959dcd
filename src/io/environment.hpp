#pragma once

#include <functional>

#include "base/clock.hpp"
#include "io/bucket.hpp"
#include "io/disk.hpp"
#include "io/routed_files.hpp"

namespace stepkeep {

/// The parts of the outside world that tests replace.
struct Environment {
  Disk disk{files_and_buckets()};
  /// Seconds on a steady clock. Called from any thread.
  std::function<double()> now = steady_seconds;
  OpenBucket open_bucket = stepkeep::open_bucket;
};

}  // namespace stepkeep
