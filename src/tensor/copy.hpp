#pragma once

// Moves and compares whole tensors, wherever their bytes are, in a few megabytes of memory.

#include <span>

#include "policy/matching.hpp"
#include "tensor/staging_buffer.hpp"

namespace stepkeep {

/// Copies each pair's first tensor into its second, which has the same dtype and shape.
/// What goes to a CUDA device passes through `buffer`.
void copy_tensors(std::span<const TensorPair> pairs, std::size_t threads, StagingBuffer& buffer);

/// The tensors have the same dtype and shape.
bool have_equal_bytes(const Tensor& left, const Tensor& right);

}  // namespace stepkeep
