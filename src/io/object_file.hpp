#pragma once

// A bucket's objects as files. Their calls throw as the Bucket's do.

#include "io/bucket.hpp"

namespace stepkeep {

/// For reading an object of `bytes`. Opening makes no request.
std::unique_ptr<File> open_object(BucketReader& bucket, std::string key, std::uint64_t bytes);

/// For writing. Parts go up as they are written, and the object appears whole, by `sync` or `close`
/// at the latest. If there is an `original`, the server copies the parts from that, until it fails
/// to report the digest of what is written.
std::unique_ptr<File> create_object(Bucket& bucket, std::string key, IfTaken if_taken,
                                    std::uint64_t expected_bytes, std::string original = "");

/// Has the server copy an object of `bytes`, unchecked. Returns false if it does not.
bool copy_object(Bucket& bucket, const std::string& from, const std::string& to,
                 std::uint64_t bytes);

}  // namespace stepkeep
