#include "transfer/copy.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "transfer/parallel.hpp"
#include "transfer/tensor_bytes.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t block_bytes = std::size_t{4} << 20U;

void copy_range(const Tensor& from, const Tensor& to, std::size_t begin, std::size_t end) {
  if (is_plain_memory(to)) {
    from.read(begin, {static_cast<std::byte*>(to.data) + begin, end - begin});
    return;
  }
  std::vector<std::byte> block;
  for (auto offset = begin; offset < end; offset += block_bytes) {
    block.resize(std::min(block_bytes, end - offset));
    from.read(offset, block);
    to.write(offset, block);
  }
}

}  // namespace

void copy_tensors(std::span<const TensorPair> pairs, std::size_t threads) {
  struct Range {
    const TensorPair* pair;
    std::size_t begin;
    std::size_t end;
  };
  std::vector<Range> ranges;
  for (const auto& pair : pairs) {
    const auto bytes = pair.second->bytes();
    // A TensorAccess is promised that its writes never run side by side.
    const auto stride = pair.second->access ? bytes : block_bytes;
    for (std::size_t begin = 0; begin < bytes; begin += stride) {
      ranges.push_back({&pair, begin, std::min(begin + stride, bytes)});
    }
  }
  parallel_for(ranges.size(), threads, [&](std::size_t index) {
    const auto& [pair, begin, end] = ranges[index];
    copy_range(*pair->first, *pair->second, begin, end);
  });
}

void for_each_block(const Tensor& left, const Tensor& right, const BlockVisitor& visit) {
  std::vector<std::byte> lefts;
  std::vector<std::byte> rights;
  for (std::size_t offset = 0; offset < left.bytes(); offset += block_bytes) {
    lefts.resize(std::min(block_bytes, left.bytes() - offset));
    rights.resize(lefts.size());
    left.read(offset, lefts);
    right.read(offset, rights);
    visit(lefts, rights);
  }
}

bool have_equal_bytes(const Tensor& left, const Tensor& right) {
  bool equal = true;
  for_each_block(left, right, [&](auto lefts, auto rights) {
    equal &= std::memcmp(lefts.data(), rights.data(), lefts.size()) == 0;
  });
  return equal;
}

}  // namespace stepkeep
