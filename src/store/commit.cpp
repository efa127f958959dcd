#include "store/commit.hpp"

#include <vector>

#include "base/fail.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

Path scratch_beside(const Path& path) { return path.parent_path() / names::scratch(); }

/// Folders are written under a hidden name, and renamed.
class ByRename final : public Commit {
 public:
  explicit ByRename(Disk disk) : disk_(disk) {}

  [[nodiscard]] Path stage(const Path& destination) const override {
    auto staged = scratch_beside(destination);
    disk_.make_folder(staged);
    return staged;
  }

  void publish(const Path& staged, std::string_view checksums,
               const Path& destination) const override {
    disk_.write_file(staged / names::checksums, checksums);
    disk_.sync_folder(staged);
    disk_.rename(staged, destination);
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
      disk_.rename(folder, hidden.emplace_back(scratch_beside(folder)));
    }
    disk_.sync_folder(folders.front().parent_path());
    for (const auto& folder : hidden) disk_.remove_scratch(folder);
  }

  void move(const Path& from, const Path& to) const override {
    disk_.rename(from, to);
    disk_.sync_folder(to.parent_path());
    disk_.sync_folder(from.parent_path());
  }

 private:
  Disk disk_;
};

/// Folders are written in place, and SHA256SUMS is the commit. While a folder is incomplete it also
/// holds a flag, which tells it from a checkpoint that has lost that file to damage.
class ByMarker final : public Commit {
 public:
  explicit ByMarker(Disk disk) : disk_(disk) {}

  [[nodiscard]] Path stage(const Path& destination) const override {
    disk_.make_folder(destination);
    try {
      flag(destination);
    } catch (...) {
      best_effort([&] { disk_.remove_tree(destination); });
      throw;
    }
    return destination;
  }

  void publish(const Path& staged, std::string_view checksums, const Path&) const override {
    disk_.sync_folder(staged);
    disk_.write_file(staged / names::checksums, checksums);
    unflag(staged);
  }

  void abandon(const Path& staged) const override {
    flag(staged);
    disk_.remove_tree(staged / names::checksums);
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
    const auto copy = stage(to);
    for (const auto& folder : tree.folders) disk_.make_folder(copy / folder);
    for (const auto& file : tree.files) {
      if (file == names::checksums || file == names::unfinished) continue;
      disk_.copy_file(from / file, copy / file).finish();
    }
    for (const auto& folder : tree.folders) disk_.sync_folder(copy / folder);
    disk_.sync_folder(copy);
    if (disk_.exists(from / names::checksums)) {
      disk_.copy_file(from / names::checksums, copy / names::checksums).finish();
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

}  // namespace

std::unique_ptr<Commit> make_commit(Disk disk, CommitMode mode) {
  if (mode == CommitMode::marker) return std::make_unique<ByMarker>(disk);
  return std::make_unique<ByRename>(disk);
}

CommitMode probe_commit_mode(Disk disk, const Path& folder, CommitMode mode) {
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
    if (!wrote || !is_unsupported(error)) throw;
    if (mode == CommitMode::automatic) return CommitMode::marker;
    throw Error(error.code(), cat(error.what(), "; set commit=marker"), error.cause());
  }
  disk.remove_tree(mode == CommitMode::marker ? probe : renamed);
  return mode == CommitMode::marker ? mode : CommitMode::rename;
}

}  // namespace stepkeep
