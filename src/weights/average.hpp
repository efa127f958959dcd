#pragma once

#include "weights/export.hpp"

namespace stepkeep {

/// The checkpoints of the newest run's last `count` steps that have healthy weights, oldest first.
/// Throws Error{not_found} if there are fewer, and the `problem` of one that cannot be read.
History last_with_weights(const History& history, std::size_t count);

/// Makes the job, which exports the last of `sources`, export their mean. Sums are made in float64,
/// a block at a time, as the export reads them. Integers, booleans and tensors that read as NaN
/// from the start stay those of the last. Throws Error{state_mismatch} unless all have the same
/// tensors.
void average_weights(ExportJob& job, const History& sources);

}  // namespace stepkeep
