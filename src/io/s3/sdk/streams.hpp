#pragma once

// The caller's memory as the streams that the SDK wants, without a copy.

#include <aws/core/utils/stream/PreallocatedStreamBuf.h>
#include <aws/core/utils/stream/ResponseStream.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <sstream>

namespace stepkeep::s3 {

inline std::shared_ptr<Aws::IOStream> stream_from(std::span<const std::byte> bytes) {
  // A request's body is only read.
  auto* data = reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data()));
  return std::make_shared<Aws::Utils::Stream::DefaultUnderlyingStream>(
      Aws::MakeUnique<Aws::Utils::Stream::PreallocatedStreamBuf>("stepkeep", data, bytes.size()));
}

/// Writes what fits into `out`, and counts all. An error's text comes the same way, and may be
/// longer than `out`, so the start is also kept for the SDK to read.
class Sink final : public std::stringbuf {
 public:
  Sink(std::span<std::byte> out, std::size_t& received) : out_(out), received_(received = 0) {}

 protected:
  std::streamsize xsputn(const char* data, std::streamsize count) override {
    const auto size = static_cast<std::size_t>(count);
    if (received_ < longest_error) {
      std::stringbuf::xsputn(data, std::min<std::streamsize>(count, longest_error));
    }
    const auto room = out_.subspan(std::min(received_, out_.size()));
    std::copy_n(reinterpret_cast<const std::byte*>(data), std::min(size, room.size()), room.data());
    received_ += size;
    return count;
  }

 private:
  static constexpr std::size_t longest_error = 16 << 10;

  std::span<std::byte> out_;
  std::size_t& received_;
};

/// Each try of a request gets a new stream, which starts `received` again.
inline Aws::IOStreamFactory stream_into(std::span<std::byte> out, std::size_t& received) {
  return [out, &received] {
    return Aws::New<Aws::Utils::Stream::DefaultUnderlyingStream>(
        "stepkeep", Aws::MakeUnique<Sink>("stepkeep", out, received));
  };
}

}  // namespace stepkeep::s3
