#pragma once

#include "base/interrupt.hpp"
#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// The bytes of `tensors`, where tied ones count once.
std::uint64_t distinct_bytes(std::span<const Tensor> tensors);

/// Makes `progress` hear of each read of the tensors, on the reader's thread. They stay tied.
void watch_reads(std::span<Tensor> tensors, const Progress& progress);

}  // namespace stepkeep
