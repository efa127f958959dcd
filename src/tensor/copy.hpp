#pragma once

// Moves and compares whole tensors, wherever their bytes are, in a few megabytes of memory.

#include <span>

#include "base/interrupt.hpp"
#include "policy/matching.hpp"
#include "tensor/staging_buffer.hpp"

namespace stepkeep {

/// Copies each pair's first tensor into its second, which has the same dtype and shape.
/// What goes to a CUDA device passes through `buffer`.
void copy_tensors(std::span<const TensorPair> pairs, std::size_t threads, StagingBuffer& buffer);

/// Copies each tensor, in row-major order, to its place in host memory. It is fastest even if the
/// system has yet to supply the pages there.
void copy_to_new_memory(std::span<const Tensor> tensors, std::span<void* const> places,
                        std::size_t threads, const Progress& progress);

/// The tensors have the same dtype and shape.
bool have_equal_bytes(const Tensor& left, const Tensor& right);

}  // namespace stepkeep
