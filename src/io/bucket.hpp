#pragma once

// The seam to object storage. Each method is about one request, and retries nothing: that is for
// RetryingBucket. All are safe from any thread and in a forked child, and throw Error{io} with the
// object's address and the cause, which never holds a credential. The cause EAGAIN says that a
// later try may succeed, and ENOTSUP that the store lacks something. The server checks what is
// written against a checksum.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/file_system.hpp"
#include "stepkeep/error.hpp"

namespace stepkeep {

/// The objects under one prefix, for reading. Keys are relative to the prefix.
class BucketReader {
 public:
  struct Object {
    std::string key;
    std::uint64_t bytes = 0;
    std::string version;  ///< Changes when the contents do: the ETag.
  };

  virtual ~BucketReader() = default;

  /// Every object whose key starts with `prefix`, sorted by key. A bucket that does not exist is an
  /// error.
  virtual std::vector<Object> list(const std::string& prefix) = 0;
  /// Fills `out`, which is not empty. An absent key has the cause ENOENT, and an object that ends
  /// too early is Error{malformed}.
  virtual void read(const std::string& key, std::uint64_t offset, std::span<std::byte> out) = 0;
};

class Bucket : public BucketReader {
 public:
  /// An object on its way in, in parts.
  struct Upload {
    std::string key;
    std::string id;
  };

  /// Bytes of a stored object.
  struct Range {
    std::string key;
    std::uint64_t offset = 0;
    std::uint64_t bytes = 0;
  };

  /// As much of a listing as one request brings, in any order.
  struct Page {
    std::vector<Object> objects;
    std::string next;  ///< The token for the next page. Empty on the last.
  };

  static constexpr std::uint64_t most_parts = 10'000;  ///< In one object.
  static constexpr std::size_t most_keys_per_removal = 1000;

  std::vector<Object> list(const std::string& prefix) final {
    std::vector<Object> all;
    Page page;
    do {
      page = list_page(prefix, page.next);
      std::ranges::move(page.objects, std::back_inserter(all));
    } while (!page.next.empty());
    std::ranges::sort(all, {}, &Object::key);
    return all;
  }
  /// An empty `token` asks for the first page.
  virtual Page list_page(const std::string& prefix, const std::string& token) = 0;

  /// With `IfTaken::fail` it is one atomic, conditional write, and throws Error{already_exists}.
  virtual void write(const std::string& key, std::span<const std::byte> bytes,
                     IfTaken if_taken) = 0;
  /// Takes up to `most_keys_per_removal` keys, and RetryingBucket any number. An absent key is no
  /// error.
  virtual void remove(std::span<const std::string> keys) = 0;

  virtual Upload begin_upload(const std::string& key) = 0;
  /// Parts count from 0, and all but the last have at least 5 MiB. Returns the part's receipt.
  virtual std::string write_part(const Upload& upload, std::size_t index,
                                 std::span<const std::byte> bytes) = 0;
  /// As `write_part`, but the server copies the bytes. If any are `expected`, the receipt is empty
  /// unless the server reports their digest. The part may then be written over.
  virtual std::string copy_part(const Upload& upload, std::size_t index, const Range& from,
                                std::span<const std::byte> expected) = 0;
  /// Never replaces an object: throws Error{already_exists}.
  virtual void finish_upload(const Upload& upload, std::span<const std::string> receipts) = 0;
  /// An upload that is gone already is no error.
  virtual void abort_upload(const Upload& upload) = 0;
  /// The uploads that are neither finished nor aborted, from all pages.
  virtual std::vector<Upload> list_uploads() = 0;

  /// While this is on, the requests under way and all new ones fail within about a second.
  virtual void set_cancelled(bool on) noexcept = 0;
  /// What `copy_part` is good for here. It turns to `none` once the store has refused a copy.
  [[nodiscard]] virtual Reuse reuse() = 0;
  /// How often the user's configuration wants a request to be tried.
  [[nodiscard]] virtual int tries() const noexcept { return 1; }
};

inline std::optional<Bucket::Object> find_object(BucketReader& bucket, const std::string& key) {
  for (auto& object : bucket.list(key)) {
    if (object.key == key) return std::move(object);
  }
  return std::nullopt;
}

inline bool is_transient(const Error& error) {
  return error.cause() == std::errc::resource_unavailable_try_again;
}

/// A client for "s3://bucket" or "s3://bucket/prefix", which has no '/' at its end. It makes no
/// request. In a build without the AWS SDK, throws Error{invalid_setting} with the way to get it.
std::unique_ptr<Bucket> open_bucket(const std::string& address);

}  // namespace stepkeep
