#pragma once

// What the core and libstepkeep_s3 know of each other. The library is loaded when a bucket is first
// opened, so nothing else needs the AWS SDK. The two sides may have different C++ runtimes or
// string ABIs: only numbers and views cross, and no exception or ownership does.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace stepkeep::s3 {

enum class Fault : std::uint8_t { absent, taken, too_short, unavailable, unsupported, other };

/// What shows the bytes of a copy that the server has made, at no charge for a download.
enum class CopyCheck : std::uint8_t { none, reading, digest };

/// Takes the answer to one call. Views last only while a method runs.
class Reply {
 public:
  /// `tag` is an object's or a part's ETag, or an upload's id.
  virtual void add(std::string_view key, std::uint64_t bytes, std::string_view tag) noexcept = 0;
  /// A listing goes on with the page `token`.
  virtual void set_next_page(std::string_view token) noexcept = 0;
  virtual void fail(Fault fault, std::string_view cause) noexcept = 0;

 protected:
  ~Reply() = default;
};

/// The methods of `Bucket`, with whole keys.
class Client {
 public:
  using Texts = std::span<const std::string_view>;

  virtual void list_page(std::string_view prefix, std::string_view token,
                         Reply& reply) noexcept = 0;
  virtual void read(std::string_view key, std::uint64_t offset, std::span<std::byte> out,
                    Reply& reply) noexcept = 0;
  virtual void write(std::string_view key, std::span<const std::byte> bytes, bool only_if_absent,
                     Reply& reply) noexcept = 0;
  virtual void remove(Texts keys, Reply& reply) noexcept = 0;

  virtual void begin_upload(std::string_view key, Reply& reply) noexcept = 0;
  virtual void write_part(std::string_view key, std::string_view id, std::size_t index,
                          std::span<const std::byte> bytes, Reply& reply) noexcept = 0;
  virtual void copy_part(std::string_view key, std::string_view id, std::size_t index,
                         std::string_view from, std::uint64_t offset, std::uint64_t bytes,
                         std::span<const std::byte> expected, Reply& reply) noexcept = 0;
  virtual void finish_upload(std::string_view key, std::string_view id, Texts receipts,
                             Reply& reply) noexcept = 0;
  virtual void abort_upload(std::string_view key, std::string_view id, Reply& reply) noexcept = 0;
  virtual void list_uploads(std::string_view prefix, Reply& reply) noexcept = 0;

  virtual void set_cancelled(bool on) noexcept = 0;
  [[nodiscard]] virtual CopyCheck copy_check() const noexcept = 0;
  [[nodiscard]] virtual int tries() const noexcept = 0;
  virtual void destroy() noexcept = 0;

 protected:
  ~Client() = default;
};

/// The library's one symbol. Returns null after `Reply::fail`.
extern "C" Client* stepkeep_s3_connect(const char* bucket, Reply* reply) noexcept;

}  // namespace stepkeep::s3
