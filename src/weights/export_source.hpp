#pragma once

// What an export takes from a checkpoint, or from the folder that the run's writers have filled.

#include "weights/export.hpp"

namespace stepkeep {

/// Sets the job's items to the verified ones that its `module` means, with slices joined, and its
/// model to what the files describe. The rest of `entry` may be damaged.
void read_for_export(ExportJob& job, Disk disk, const Entry& entry, const Listener& report);

/// For a job that has its items: sets its model to what the writers' files in `folder` describe.
void describe_live_model(ExportJob& job, Disk disk, const Path& folder);

/// Gives such a job the model's adapters, once it has the whole tensors.
void add_live_adapters(ExportJob& job, Disk disk);

/// Prepares an item that was read from files, which record no roles, for the export's check. That
/// then lets infinity pass, and NaN in the tensors that had it at the start.
void mark_as_healthy_when_saved(CapturedItem& item, const std::set<std::string>& nan_at_start);

/// Throws Error{unsupported} for an item whose parts have different owners.
[[noreturn]] void refuse_several_owners(const std::string& item, Sharing sharing);

}  // namespace stepkeep
