#pragma once

#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// Whether the tensor's strides are row-major, without gaps.
bool is_packed(const Tensor& tensor);

/// The most that `for_each_block` hands over at once.
inline constexpr std::size_t tensor_block_bytes = std::size_t{4} << 20U;

/// Reads the tensors on several threads, and calls `visit(tensor's index, block's index, bytes)`.
void for_each_block(
    std::span<const Tensor> tensors, std::size_t threads,
    const std::function<void(std::size_t, std::size_t, std::span<const std::byte>)>& visit);

}  // namespace stepkeep
