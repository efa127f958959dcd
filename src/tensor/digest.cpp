#include "tensor/digest.hpp"

#include "base/text.hpp"
#include "format/dtype.hpp"
#include "format/xxh3/functions.hpp"
#include "tensor/tensor_bytes.hpp"

namespace stepkeep {

std::vector<std::string> digest_tensors(std::span<const Tensor> tensors, std::size_t threads) {
  std::vector<std::vector<std::uint64_t>> hashes(tensors.size());
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor)
    hashes[tensor].resize((tensors[tensor].bytes() + tensor_block_bytes - 1) / tensor_block_bytes);
  for_each_block(tensors, threads, [&](std::size_t tensor, std::size_t block, auto bytes) {
    hashes[tensor][block] = xxh3::fastest().hash64(bytes.data(), bytes.size());
  });

  std::vector<std::string> digests;
  digests.reserve(tensors.size());
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    const auto bytes = std::as_bytes(std::span(hashes[tensor]));
    digests.push_back(cat(describe_type(tensors[tensor]), ' ',
                          xxh3::fastest().hash64(bytes.data(), bytes.size())));
  }
  return digests;
}

std::string digest_of(const Tensor& tensor) { return digest_tensors(std::span(&tensor, 1), 1)[0]; }

}  // namespace stepkeep
