#include "store/folder/folder_tier.hpp"

#include "format/names.hpp"
#include "store/folder/commit.hpp"
#include "store/folder/writer_lock.hpp"

namespace stepkeep {

std::string FolderTier::final_id() { return read_final_id(disk_, address()); }

Entry FolderTier::publish_export(Disk disk, const Path& destination, CommitMode mode,
                                 const std::function<Entry(const Path& staged)>& write) {
  disk.ensure_folder(destination.parent_path());
  const auto commit = make_commit(disk, probe_commit_mode(disk, destination.parent_path(), mode));
  const auto staged = commit->stage(destination);
  try {
    auto lock = lock_staged_folder(disk, staged);
    auto entry = write(staged);
    lock.reset();
    if (staged != destination) disk.remove(staged / names::unfinished);
    commit->publish(staged, entry.checksums, destination);
    return entry;
  } catch (...) {
    best_effort([&] { commit->abandon(staged); });
    throw;
  }
}

}  // namespace stepkeep
