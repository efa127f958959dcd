#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <stop_token>

namespace stepkeep {

/// Page-aligned memory for snapshots, kept between saves because touching new pages costs more than
/// the copy does. A forked child does not inherit it.
class StagingBuffer {
 public:
  StagingBuffer() = default;
  ~StagingBuffer();
  StagingBuffer(const StagingBuffer&) = delete;
  StagingBuffer& operator=(const StagingBuffer&) = delete;

  /// The first `bytes` of the buffer, which grows if it must. The contents are unspecified.
  std::span<std::byte> reserve(std::size_t bytes);
  /// Reserves `bytes` and touches their pages, until it is asked to stop.
  void warm(std::size_t bytes, std::size_t threads, const std::stop_token& stop);
  /// Lets devices copy to and from the buffer, until it next grows.
  void pin(int device);
  [[nodiscard]] std::size_t capacity() const { return memory_.size(); }

 private:
  std::span<std::byte> memory_;
  std::shared_ptr<void> pinned_;
};

}  // namespace stepkeep
