#pragma once

#include "run/export.hpp"

namespace stepkeep {

/// Makes the job, which exports the last of `sources`, export their mean. Sums are made in float64,
/// a block at a time, as the export reads them. Integers and booleans stay those of the last.
/// Throws Error{state_mismatch} unless all have the same tensors.
void average_weights(ExportJob& job, const History& sources);

}  // namespace stepkeep
