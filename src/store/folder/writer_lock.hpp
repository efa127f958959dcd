#pragma once

#include <optional>

#include "io/disk.hpp"
#include "stepkeep/event.hpp"

namespace stepkeep {

/// Makes this the one writer of `dir` for as long as the result lives, or until the process dies.
/// Throws Error{locked} with the holder's host and process id. Where the file system has no locks,
/// it reports a warning and returns nothing. It also warns where they hold for one host only.
std::optional<OutputFile> lock_run_folder(Disk disk, const Path& dir, const Listener& report);

/// Whether a process holds that lock, or empty if that cannot be known from here. It takes no lock
/// and writes nothing.
std::optional<bool> has_live_writer(Disk disk, const Path& dir);

/// The id of the checkpoint with which the run has finished, or an empty string. The lock file
/// holds it, and is emptied by each new writer.
std::string read_final_id(Disk disk, const Path& dir);
void write_final_id(OutputFile& lock, const std::string& id);

/// For an export, which runs beside the run's writer: tells that writer's recovery that `staged` is
/// no leftover. The lock is on the folder's `names::unfinished`, which it creates.
std::optional<OutputFile> lock_staged_folder(Disk disk, const Path& staged);

/// Whether anyone holds that lock.
bool is_being_written(Disk disk, const Path& staged);

}  // namespace stepkeep
