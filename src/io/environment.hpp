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
  /// The time of day, which is only recorded.
  std::function<std::string()> timestamp = timestamp_now;
  OpenBucket open_bucket = stepkeep::open_bucket;
  /// How often a job looks whether another has taken its run, where no lock prevents that.
  double owner_poll_seconds = 1;
  /// Unchanged tensors of fewer bytes are not worth files of their own.
  std::uint64_t least_shared_bytes = 1 << 20;
};

}  // namespace stepkeep
