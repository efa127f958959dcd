#include "tensor/staging_buffer.hpp"

#include <sys/mman.h>

#include <cerrno>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "io/accelerator.hpp"

namespace stepkeep {

std::span<std::byte> first_pinned_piece(std::span<std::byte> memory) {
  constexpr std::size_t piece = std::size_t{64} << 20U;
  return memory.first(
      std::min(memory.size(), piece - reinterpret_cast<std::uintptr_t>(memory.data()) % piece));
}

StagingBuffer::~StagingBuffer() {
  pinned_.reset();
  if (!memory_.empty()) ::munmap(memory_.data(), memory_.size());
}

std::span<std::byte> StagingBuffer::reserve(std::size_t bytes) {
  if (bytes <= capacity()) return memory_.first(bytes);
  // With room to spare, so that a JSON value that grows a little does not move the buffer.
  constexpr std::size_t granule = std::size_t{16} << 20U;
  const auto size = (bytes / granule + 2) * granule;
  pinned_.reset();
  void* address = memory_.empty() ? ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                                  : ::mremap(memory_.data(), memory_.size(), size, MREMAP_MAYMOVE);
  if (address == MAP_FAILED) {
    const std::error_code cause(errno, std::generic_category());
    throw Error(ErrorCode::io,
                cat("cannot reserve ", format_bytes(size), " for a snapshot: ", cause.message(),
                    "; set max_staging_bytes"),
                cause);
  }
  // Advice, which a kernel may decline.
  ::madvise(address, size, MADV_HUGEPAGE);
  ::madvise(address, size, MADV_DONTFORK);
  memory_ = {static_cast<std::byte*>(address), size};
  return memory_.first(bytes);
}

void StagingBuffer::warm(std::size_t bytes, std::size_t threads, const std::stop_token& stop) {
  constexpr std::size_t page_bytes = 4096;
  constexpr std::size_t block = std::size_t{8} << 20U;
  const auto memory = reserve(bytes);
  parallel_for((bytes + block - 1) / block, threads, [&](std::size_t index) {
    const auto end = std::min(bytes, (index + 1) * block);
    for (auto offset = index * block; offset < end && !stop.stop_requested(); offset += page_bytes)
      memory[offset] = {};
  });
}

void StagingBuffer::pin(int device) {
  if (pinned_) return;
  auto& pins = pinned_.emplace();
  auto left = memory_;
  while (!left.empty()) {
    const auto piece = first_pinned_piece(left);
    if (!pins.emplace_back(accelerator()->pin(device, piece))) break;
    left = left.subspan(piece.size());
  }
  unpinned_bytes_ = left.size();
}

}  // namespace stepkeep
