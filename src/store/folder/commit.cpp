#include "store/folder/commit.hpp"

#include <vector>

#include "base/fail.hpp"
#include "format/names.hpp"
#include "store/checkpoint/read_entry.hpp"
#include "store/copy_files.hpp"

namespace stepkeep {
namespace {

Path scratch_beside(const Path& path) { return path.parent_path() / names::scratch(); }

/// Folders are written in place, and the commit file comes last. While a folder is incomplete it
/// also holds a flag, which tells it from a checkpoint that has lost that file to damage.
class ByMarker final : public Commit {
 public:
  explicit ByMarker(Disk disk) : disk_(disk) {}

  [[nodiscard]] Path stage(const Path& destination) const override {
    disk_.make_folder(destination);
    try {
      // Not empty, or mountpoint-s3 would show the folder to other ranks only some time later.
      auto file = disk_.create(destination / names::unfinished);
      file.write("stepkeep");
      file.close();
      disk_.sync_folder(destination);
    } catch (...) {
      best_effort([&] { disk_.remove_tree(destination); });
      throw;
    }
    return destination;
  }

  void publish(const Path& staged, const Checksums& checksums, const Path&) const override {
    disk_.sync_folder(staged);
    disk_.write_file(staged / list_file(checksums), encode_checksums(checksums));
    unflag(staged);
  }

  void abandon(const Path& staged) const override {
    flag(staged);
    disk_.remove_tree(staged / commit_file_in(disk_, staged));
    disk_.sync_folder(staged);
    for (const auto& name : disk_.list(staged)) {
      if (name != names::unfinished) disk_.remove_tree(staged / name);
    }
    disk_.sync_folder(staged);
    disk_.remove_tree(staged);
  }

  void discard(std::span<const Path> folders) const override {
    for (const auto& folder : folders) abandon(folder);
  }

  void move(const Path& from, const Path& to) const override {
    const auto tree = disk_.walk(from, Links::keep);
    const auto commit_file = commit_file_in(disk_, from);
    const auto copy = stage(to);
    for (const auto& folder : tree.folders) disk_.make_folder(copy / folder);
    for (const auto& file : tree.files) {
      if (file == commit_file || file == names::unfinished) continue;
      copy_file(disk_, from / file, copy / file).finish();
    }
    for (const auto& folder : tree.folders) disk_.sync_folder(copy / folder);
    disk_.sync_folder(copy);
    if (disk_.exists(from / commit_file)) {
      copy_file(disk_, from / commit_file, copy / commit_file).finish();
    }
    unflag(copy);
    abandon(from);
  }

 private:
  void flag(const Path& folder) const {
    if (!disk_.exists(folder / names::unfinished)) disk_.create(folder / names::unfinished).close();
    disk_.sync_folder(folder);
  }

  void unflag(const Path& folder) const {
    disk_.sync_folder(folder);
    disk_.remove(folder / names::unfinished);
    disk_.sync_folder(folder);
    disk_.sync_folder(folder.parent_path());
  }

  Disk disk_;
};

/// Folders are written under a hidden name, and renamed. One that has more files than the mount
/// will rename is handled as ByMarker does it.
class ByRename final : public Commit {
 public:
  explicit ByRename(Disk disk) : disk_(disk), in_place_(disk) {}

  [[nodiscard]] Path stage(const Path& destination) const override {
    auto staged = scratch_beside(destination);
    disk_.make_folder(staged);
    return staged;
  }

  void publish(const Path& staged, const Checksums& checksums,
               const Path& destination) const override {
    disk_.write_file(staged / list_file(checksums), encode_checksums(checksums));
    disk_.sync_folder(staged);
    if (!try_rename(staged, destination)) {
      publish_file_by_file(staged, checksums, destination);
      return;
    }
    try {
      disk_.sync_folder(destination.parent_path());
    } catch (...) {
      // Nobody may rely on a checkpoint that is not known to be durable.
      best_effort([&] { discard(std::span(&destination, 1)); });
      throw;
    }
  }

  void abandon(const Path& staged) const override { disk_.remove_tree(staged); }

  void discard(std::span<const Path> folders) const override {
    if (folders.empty()) return;
    std::vector<Path> hidden;
    for (const auto& folder : folders) {
      if (auto scratch = scratch_beside(folder); try_rename(folder, scratch)) {
        hidden.push_back(std::move(scratch));
      } else {
        in_place_.abandon(folder);
      }
    }
    disk_.sync_folder(folders.front().parent_path());
    for (const auto& folder : hidden) disk_.remove_scratch(folder);
  }

  void move(const Path& from, const Path& to) const override {
    if (!try_rename(from, to)) {
      in_place_.move(from, to);
      return;
    }
    disk_.sync_folder(to.parent_path());
    disk_.sync_folder(from.parent_path());
  }

 private:
  /// Returns false, having changed nothing, if the folder has too many files.
  [[nodiscard]] bool try_rename(const Path& from, const Path& to) const try {
    disk_.rename(from, to);
    return true;
  } catch (const Error& error) {
    if (!is_over_rename_limit(error)) throw;
    return false;
  }

  void publish_file_by_file(const Path& staged, const Checksums& checksums,
                            const Path& destination) const {
    const auto folders = disk_.walk(staged, Links::keep).folders;
    const auto target = in_place_.stage(destination);
    try {
      for (const auto& folder : folders) disk_.make_folder(target / folder);
      for (const auto& [file, digest] : checksums) {
        disk_.rename(staged / file, target / file);
      }
      for (const auto& folder : folders) disk_.sync_folder(target / folder);
      disk_.remove_tree(staged);
      in_place_.publish(target, checksums, destination);
    } catch (...) {
      best_effort([&] { in_place_.abandon(target); });
      throw;
    }
  }

  Disk disk_;
  ByMarker in_place_;
};

}  // namespace

std::unique_ptr<Commit> make_commit(Disk disk, CommitMode mode) {
  if (mode == CommitMode::marker) return std::make_unique<ByMarker>(disk);
  return std::make_unique<ByRename>(disk);
}

CommitMode probe_commit_mode(Disk disk, const Path& folder, CommitMode mode) {
  if (!disk.traits(folder).has_folders) return CommitMode::marker;
  if (mode == CommitMode::automatic && disk.habits(folder).renames_in_steps)
    mode = CommitMode::marker;
  const auto probe = folder / names::scratch();
  const auto renamed = folder / names::scratch();
  bool wrote = false;
  try {
    disk.make_folder(probe);
    disk.create(probe / "probe").write("stepkeep");
    wrote = true;
    if (mode != CommitMode::marker) disk.rename(probe, renamed);
  } catch (const Error& error) {
    best_effort([&] { disk.remove_tree(probe); });
    if (!wrote || !(is_unsupported(error) || is_over_rename_limit(error))) throw;
    if (mode == CommitMode::automatic) return CommitMode::marker;
    if (is_over_rename_limit(error)) throw;  // It names the way out already.
    throw Error(error.code(), cat(error.what(), "; set commit=marker"), error.cause());
  }
  disk.remove_tree(mode == CommitMode::marker ? probe : renamed);
  return mode == CommitMode::marker ? mode : CommitMode::rename;
}

}  // namespace stepkeep
