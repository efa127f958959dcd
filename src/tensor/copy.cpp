#include "tensor/copy.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "base/parallel.hpp"
#include "tensor/chunk_map.hpp"
#include "tensor/device_copies.hpp"
#include "tensor/tensor_bytes.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t copied_bytes = std::size_t{4} << 20U;
constexpr std::size_t huge_page_bytes = std::size_t{2} << 20U;

struct Range {
  const Tensor* from;
  const Tensor* to;
  std::size_t begin;
  std::size_t end;
};

void copy_to_host(const Range& range) {
  const auto& [from, to, begin, end] = range;
  if (!to->access && is_packed(*to)) {
    from->read(begin, {static_cast<std::byte*>(to->data) + begin, end - begin});
    return;
  }
  std::vector<std::byte> block;
  for (auto offset = begin; offset < end; offset += copied_bytes) {
    block.resize(std::min(copied_bytes, end - offset));
    from->read(offset, block);
    to->write(offset, block);
  }
}

/// Each lane has one pinned block. While it waits for the device, the others read.
void copy_to_devices(const std::vector<Range>& ranges, std::size_t lanes, StagingBuffer& buffer) {
  DeviceCopies copies;
  for (const auto& range : ranges) copies.follow(*range.to);
  if (copies.is_empty()) return;
  const auto blocks = buffer.reserve(lanes * copied_bytes);
  buffer.pin(copies.any_device());
  parallel_for(lanes, lanes, [&](std::size_t lane) {
    for (auto index = lane; index < ranges.size(); index += lanes) {
      const auto& [from, to, begin, end] = ranges[index];
      const auto block = blocks.subspan(lane * copied_bytes, end - begin);
      from->read(begin, block);
      copies.copy_in(*to, begin, block);
      DeviceCopies::wait(copies.mark());
    }
  });
}

/// Has the system supply the pages at a go, and huge ones where they fit. A fault for each page
/// costs more than the copy into it. Both calls are hints, which an old kernel refuses.
void prefault(std::span<std::byte> memory) {
  const auto advise = [&](std::size_t unit, int advice) {
    void* begin = memory.data();
    auto bytes = memory.size();
    if (std::align(unit, unit, begin, bytes) != nullptr)
      ::madvise(begin, bytes / unit * unit, advice);
  };
  constexpr int populate_write = 23;  // Older headers lack MADV_POPULATE_WRITE.
  constexpr std::size_t largest_small_page = 64 << 10;
  advise(huge_page_bytes, MADV_HUGEPAGE);
  advise(largest_small_page, populate_write);
}

}  // namespace

void copy_tensors(std::span<const TensorPair> pairs, std::size_t threads, StagingBuffer& buffer) {
  std::vector<Range> to_host;
  std::vector<Range> to_devices;
  for (const auto& [from, to] : pairs) {
    const auto bytes = to->bytes();
    // A TensorAccess is promised that its writes never run side by side.
    const auto stride = to->access ? bytes : copied_bytes;
    for (std::size_t begin = 0; begin < bytes; begin += stride) {
      (is_on_accelerator(*to) ? to_devices : to_host)
          .push_back({from, to, begin, std::min(begin + stride, bytes)});
    }
  }
  parallel_for(to_host.size(), threads, [&](std::size_t index) { copy_to_host(to_host[index]); });
  copy_to_devices(to_devices, ChunkMap::lanes_for(threads), buffer);
}

void copy_to_new_memory(std::span<const Tensor> tensors, std::span<void* const> places,
                        std::size_t threads, const Progress& progress) {
  struct Piece {
    const Tensor* from;
    std::size_t offset;
    std::span<std::byte> to;
  };
  std::vector<Piece> pieces;
  std::size_t total = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::span place(static_cast<std::byte*>(places[i]), tensors[i].bytes());
    // Pieces end where huge pages do, unless that would split an element.
    const auto element = element_size(tensors[i].dtype);
    const auto lead =
        reinterpret_cast<std::uintptr_t>(places[i]) % huge_page_bytes / element * element;
    for (std::size_t begin = 0; begin < place.size();) {
      const auto end = std::min(begin + copied_bytes - (begin == 0 ? lead : 0), place.size());
      pieces.push_back({&tensors[i], begin, place.subspan(begin, end - begin)});
      begin = end;
    }
    total += place.size();
  }
  // A thread takes longer to start than a little takes to copy.
  parallel_for(pieces.size(), std::min(threads, 1 + total / huge_page_bytes),
               [&](std::size_t index) {
                 const auto& [from, offset, to] = pieces[index];
                 prefault(to);
                 from->read(offset, to);
                 if (progress) progress(to.size());
               });
}

bool have_equal_bytes(const Tensor& left, const Tensor& right) {
  std::vector<std::byte> lefts;
  std::vector<std::byte> rights;
  for (std::size_t offset = 0; offset < left.bytes(); offset += copied_bytes) {
    lefts.resize(std::min(copied_bytes, left.bytes() - offset));
    rights.resize(lefts.size());
    left.read(offset, lefts);
    right.read(offset, rights);
    if (std::memcmp(lefts.data(), rights.data(), lefts.size()) != 0) return false;
  }
  return true;
}

}  // namespace stepkeep
