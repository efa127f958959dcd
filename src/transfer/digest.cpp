#include "transfer/digest.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/parallel.hpp"
#include "base/text.hpp"
#include "format/dtype.hpp"
#include "transfer/tensor_bytes.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t hashed_bytes = std::size_t{4} << 20U;

XXH64_hash_t hash_block(const Tensor& tensor, std::size_t offset) {
  const auto bytes = std::min(hashed_bytes, tensor.bytes() - offset);
  if (tensor.device.kind == Device::Kind::cpu && !tensor.access && is_packed(tensor)) {
    return XXH3_64bits(static_cast<const std::byte*>(tensor.data) + offset, bytes);
  }
  std::vector<std::byte> block(bytes);
  tensor.read(offset, block);
  return XXH3_64bits(block.data(), bytes);
}

}  // namespace

std::vector<std::string> digest_tensors(std::span<const Tensor> tensors, std::size_t threads) {
  std::vector<std::vector<XXH64_hash_t>> hashes(tensors.size());
  std::vector<std::pair<std::size_t, std::size_t>> blocks;
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    hashes[tensor].resize((tensors[tensor].bytes() + hashed_bytes - 1) / hashed_bytes);
    for (std::size_t block = 0; block < hashes[tensor].size(); ++block)
      blocks.emplace_back(tensor, block);
  }
  parallel_for(blocks.size(), threads, [&](std::size_t index) {
    const auto [tensor, block] = blocks[index];
    hashes[tensor][block] = hash_block(tensors[tensor], block * hashed_bytes);
  });

  std::vector<std::string> digests;
  digests.reserve(tensors.size());
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    const auto bytes = std::as_bytes(std::span(hashes[tensor]));
    digests.push_back(
        cat(describe_type(tensors[tensor]), ' ', XXH3_64bits(bytes.data(), bytes.size())));
  }
  return digests;
}

}  // namespace stepkeep
