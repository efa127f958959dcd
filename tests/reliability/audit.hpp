#pragma once

// Holds a World to its ledger. Each function throws what it finds wrong.

#include "reliability/world.hpp"

namespace stepkeep::test {

/// Every listed checkpoint verifies, and every promised one is there unless retention or a
/// replacement explains its absence. Returns the step that a new process must resume at.
Step audit_checkpoints(const World& world);

/// No staging folder, draft or flag is left.
void audit_tidiness(const World& world);

/// All of the above, around a new process that must resume with the right state and save again.
void audit_restart(const World& world);

/// The paths and sizes on the disk, for the message of a failed test.
std::string listing(const DiskState& disk);

}  // namespace stepkeep::test
