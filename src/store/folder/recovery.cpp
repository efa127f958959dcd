#include "store/folder/recovery.hpp"

#include "base/text.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "store/catalog.hpp"
#include "store/checkpoint/shed.hpp"
#include "store/folder/commit.hpp"
#include "store/folder/writer_lock.hpp"

namespace stepkeep {
namespace {

void settle_replacement(Disk disk, const Path& old, const Path& destination) {
  if (!disk.exists(destination)) {
    disk.rename(old, destination);
  } else if (const auto successor = read_entry(disk, destination);
             successor && !successor->problem) {
    make_commit(disk, CommitMode::rename)->discard(std::span(&old, 1));
  }
}

/// The draft is about to be removed, and a journal that was written in place may still need it.
void settle_journal(Disk disk, const Path& journal, const Path& draft) {
  if (!disk.exists(draft) || !disk.exists(journal)) return;
  try {
    const auto file = disk.open(journal);
    parse_journal(file.read_all(limits::text_bytes), journal.native());
    file.sync();
  } catch (const Error& error) {
    if (!is_damage(error.code())) throw;
    disk.overwrite_file(journal, disk.read_text(draft, limits::text_bytes));
  }
}

void settle_unfinished(Disk disk, const Path& folder) {
  if (read_entry(disk, folder)) {
    // It got as far as its commit, though perhaps only in memory.
    disk.open(folder / commit_file_in(disk, folder)).sync();
    disk.sync_folder(folder);
    disk.remove(folder / names::unfinished);
  } else {
    make_commit(disk, CommitMode::marker)->abandon(folder);
  }
}

/// An export may be using it without a lock. Once its folder is renamed it can only fail, and not
/// be published with files missing.
void discard_scratch(Disk disk, Path scratch) {
  try {
    const auto renamed = scratch.parent_path() / names::scratch();
    disk.rename(scratch, renamed);
    scratch = renamed;
  } catch (const Error& error) {
    if (!is_absent(error) && !is_unsupported(error) && !is_over_rename_limit(error)) throw;
  }
  disk.remove_scratch(scratch);
}

void clear_folder(Disk disk, const Path& folder, bool is_lock_exclusive) {
  // A killed writer's renames may be in memory only. Nothing is deleted on the strength of those.
  disk.sync_folder(folder);
  for (const auto& name : disk.list(folder)) {
    const auto path = folder / name;
    if (names::is_scratch(name)) {
      if (!is_being_written(disk, path)) discard_scratch(disk, path);
    } else if (name.starts_with(names::replaced_prefix)) {
      settle_replacement(disk, path, folder / name.substr(names::replaced_prefix.size()));
    } else if (!names::is_hidden(name)) {
      clear_if_unfinished(disk, path);
      if (disk.kind(path) == FileKind::folder)
        best_effort([&] { settle_shedding(disk, path, is_lock_exclusive); });
    }
  }
}

}  // namespace

Path replaced_path(const Path& dir, const std::string& name) {
  return dir / cat(names::replaced_prefix, name);
}

void clear_journal_draft(Disk disk, const Path& dir) {
  const auto draft = dir / names::draft(names::journal);
  settle_journal(disk, dir / names::journal, draft);
  disk.remove(draft);
}

void clear_if_unfinished(Disk disk, const Path& folder) {
  if (disk.kind(folder) == FileKind::folder && disk.exists(folder / names::unfinished) &&
      !is_being_written(disk, folder))
    settle_unfinished(disk, folder);
}

void clear_leftovers(Disk disk, const Path& dir, bool is_lock_exclusive) {
  settle_journal(disk, dir / names::journal, dir / names::draft(names::journal));
  clear_folder(disk, dir, is_lock_exclusive);
  for (const auto inner : {names::set_aside, names::exports}) {
    if (disk.kind(dir / inner) == FileKind::folder)
      clear_folder(disk, dir / inner, is_lock_exclusive);
  }
}

}  // namespace stepkeep
