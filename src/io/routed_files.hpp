#pragma once

#include <functional>
#include <memory>

#include "io/bucket.hpp"

namespace stepkeep {

using OpenBucket = std::function<std::unique_ptr<Bucket>(const std::string& address)>;

/// A file system in which s3:// addresses are paths too. All others go to `mounted`.
///
/// It keeps no listing, so each look at a bucket is a request. Writes outwait a busy server for
/// `patience` seconds.
std::unique_ptr<FileSystem> route_addresses(FileSystem& mounted, OpenBucket open, double patience);

/// `route_addresses` for this machine's files and the real buckets.
FileSystem& files_and_buckets();

}  // namespace stepkeep
