#pragma once

// A simulated disk and a bucket, watched as one.

#include "reliability/simulated_disk.hpp"
#include "reliability/world.hpp"
#include "support/memory_bucket.hpp"

namespace stepkeep::test {

/// All that outlasts a job.
struct Storage {
  DiskState disk{};
  std::map<std::string, std::string> objects{};
};

class Cluster {
 public:
  explicit Cluster(Storage storage) : disk(std::move(storage.disk)) {
    cloud.objects = std::move(storage.objects);
    files.before = [this](std::string_view call, const Path& path) {
      const std::scoped_lock guard(cloud.mutex);
      before(call, path.native());
    };
    cloud.before = [this](std::string_view call, const std::string& key) {
      before(call, "s3:" + key);
    };
  }

  /// Runs before each call to either, one at a time. It may throw, and may call `storage`.
  std::function<void(std::string_view call, const std::string& path)> before = [](auto,
                                                                                  const auto&) {};

  /// What a kill would leave now. Only from `before`, or with no job under way.
  [[nodiscard]] Storage storage() const { return {disk.state(), cloud.objects}; }

  Environment environment() {
    auto outside = cloud.environment();
    outside.disk = Disk(files);
    return outside;
  }

  static bool is_a_change(std::string_view call) {
    return call != "open" && call != "kind" && call != "read" && call != "size" &&
           !call.starts_with("list");
  }

  SimulatedDisk disk;
  WatchedFiles files{disk};
  Cloud cloud;
};

}  // namespace stepkeep::test
