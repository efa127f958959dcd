#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tensor/device_copies.hpp"

namespace stepkeep {

/// For each tensor, a digest of a few values from its middle. They show an update cheaply, unless
/// it leaves most values alone. A tensor with a TensorAccess, which may be slow or wait for the
/// trainer, always gives 0. `devices` must follow the tensors, and this waits for them.
std::vector<std::uint64_t> sample_tensors(std::span<const Tensor* const> tensors,
                                          const DeviceCopies& devices);

/// On the trainer's thread, after the work that it has queued.
std::vector<std::uint64_t> sample_tensors(std::span<const Tensor* const> tensors);

}  // namespace stepkeep
