#pragma once

// A bucket's objects as files. Their calls throw as the Bucket's do.

#include "io/bucket.hpp"

namespace stepkeep {

/// For reading an object of `bytes`. Opening makes no request.
std::unique_ptr<File> open_object(BucketReader& bucket, std::string key, std::uint64_t bytes);

/// For writing. Parts go up as they are written, and the object appears whole, by `sync` or `close`
/// at the latest.
std::unique_ptr<File> create_object(Bucket& bucket, std::string key, IfTaken if_taken,
                                    std::uint64_t expected_bytes);

}  // namespace stepkeep
