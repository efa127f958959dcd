#pragma once

#include <cstddef>
#include <span>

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
  [[nodiscard]] std::size_t capacity() const { return memory_.size(); }

 private:
  std::span<std::byte> memory_;
};

}  // namespace stepkeep
