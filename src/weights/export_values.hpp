#pragma once

// What an export does to the weights before it writes them.

#include "weights/export.hpp"

namespace stepkeep {

/// Whether the tensor's bits are no numbers, so that they must neither be rounded nor averaged.
bool had_nan_at_start(const CapturedItem& item, const std::string& tensor);

/// Throws Error{unhealthy}. `finding` is the NaN guard's.
[[noreturn]] void refuse_diverged(Step step, const std::string& finding);

/// Reads the job's items once, refuses them if they have diverged, and then gives them the names
/// and the dtype of the export. Returns the tensors that keep their dtype because they would
/// overflow.
std::vector<std::string> prepare_values(ExportJob& job, std::size_t threads);

}  // namespace stepkeep
