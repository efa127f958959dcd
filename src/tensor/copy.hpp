#pragma once

// Moves and compares whole tensors, wherever their bytes are, in a few megabytes of memory.

#include <functional>
#include <span>

#include "policy/matching.hpp"
#include "tensor/staging_buffer.hpp"

namespace stepkeep {

/// Copies each pair's first tensor into its second, which has the same dtype and shape.
/// What goes to a CUDA device passes through `buffer`.
void copy_tensors(std::span<const TensorPair> pairs, std::size_t threads, StagingBuffer& buffer);

using BlockVisitor = std::function<void(std::span<const std::byte>, std::span<const std::byte>)>;

/// Calls `visit` with matching blocks of two tensors that have the same dtype and shape.
void for_each_block(const Tensor& left, const Tensor& right, const BlockVisitor& visit);

bool have_equal_bytes(const Tensor& left, const Tensor& right);

}  // namespace stepkeep
