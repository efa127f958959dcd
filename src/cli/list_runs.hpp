#pragma once

#include "cli/commands.hpp"
#include "weights/run_reader.hpp"

namespace stepkeep::cli {

/// `ls` for a folder of runs: a line for each of `names` in the reader's folder that is a run.
/// Empty if none is.
std::optional<Report> list_runs(RunReader& reader, const std::vector<std::string>& names);

}  // namespace stepkeep::cli
