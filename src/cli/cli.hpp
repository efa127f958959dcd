#pragma once

namespace stepkeep {

/// Runs the `stepkeep` command and returns its exit status: 0 if all is fine, 1 for damage, a
/// difference or another failure, 2 for wrong use. It may be called any number of times.
int run_cli(int argc, const char* const* argv);

}  // namespace stepkeep
