#pragma once

// A bucket's objects as files. Their calls throw as the Bucket's do.

#include "io/bucket.hpp"

namespace stepkeep {

/// For reading. `contents` are the object's, if they are known already.
std::unique_ptr<File> open_object(Bucket& bucket, Bucket::Object object, std::string contents = {});

/// For writing. The object appears, whole, at `sync` or `close`. Parts go up as they are written.
std::unique_ptr<File> create_object(Bucket& bucket, std::string key, IfTaken if_taken,
                                    std::uint64_t expected_bytes);

}  // namespace stepkeep
