#include "store/folder/folder_home.hpp"

#include <algorithm>
#include <set>

#include "base/fail.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "format/pointer.hpp"
#include "store/copy_files.hpp"
#include "store/folder/folder_tier.hpp"
#include "store/folder/recovery.hpp"
#include "store/folder/writer_lock.hpp"

namespace stepkeep {
namespace {

/// `name` in `folder`, with a number after it if that is taken.
Path free_place(Disk disk, const Path& folder, const std::string& name) {
  auto place = folder / name;
  for (int copy = 2; disk.exists(place); ++copy) place = folder / cat(name, '.', copy);
  return place;
}

}  // namespace

void FolderHome::lock(CommitMode mode, Purpose purpose) {
  is_locked() ? prepare_to_write() : lock_afresh(mode, purpose);
}

void FolderHome::lock_afresh(CommitMode mode, Purpose purpose) try {
  disk_.ensure_folder(dir_);
  const auto finished_with = read_final_id(disk_, dir_);
  lock_ = lock_run_folder(disk_, dir_);
  is_only_writer_ = is_lock_exclusive_ = lock_ && !disk_.habits(dir_).locks_one_host_only;
  if (!finished_with.empty()) mark_final(finished_with);  // Locking has emptied the file.
  // Before the probe, which may need the space.
  if (is_only_writer_) clear_leftovers(disk_, dir_, is_lock_exclusive_);
  try {
    use_commit_mode(probe_commit_mode(disk_, dir_, mode));
  } catch (const Error& error) {
    if (purpose != Purpose::tidy || !is_out_of_space(error)) throw;
    use_commit_mode(mode == CommitMode::marker ? mode : CommitMode::rename);
  }
  is_locked_ = true;
  read_folder();
  needs_recovery_ = false;
} catch (...) {
  unlock();
  throw;
}

void FolderHome::unlock() {
  is_locked_ = keeps_out_format_1_ = false;
  commit_.reset();
  lock_.reset();
  contents_ = {};
}

std::optional<Ownership::Place> FolderHome::shared_place() {
  if (is_lock_exclusive_) return std::nullopt;
  return Ownership::Place{disk_, dir_};
}

void FolderHome::take_over() {
  if (std::exchange(is_only_writer_, true)) return;
  needs_recovery_ = true;
  prepare_to_write();
}

void FolderHome::use_commit_mode(CommitMode mode) {
  commit_ = make_commit(disk_, mode);
  can_replace_ = mode == CommitMode::rename;
}

void FolderHome::mark_final(const std::string& id) {
  best_effort([&] {
    if (!lock_ || id == read_final_id(disk_, dir_)) return;
    fence_();
    write_final_id(*lock_, id);
    is_marked_final_ = !id.empty();
  });
}

/// Runs `change`, and leaves the folder marked for recovery if it throws.
template <class Change>
void FolderHome::changing(const Change& change) {
  fence_();
  const bool before = std::exchange(needs_recovery_, true);
  change();
  needs_recovery_ = before;
}

void FolderHome::read_folder() {
  contents_ = read_catalog(disk_, dir_);
  for (const auto& entry : history()) {
    if (entry.problem && !is_damage(entry.problem->code())) throw Error(*entry.problem);
  }
  for (auto& entry : std::exchange(contents_.abandoned, {})) {
    move_aside(std::move(entry), "a rollback or a later job has left it behind");
  }
  if (!contents_.journal.returning.empty()) move_back_returning();
}

void FolderHome::prepare_to_write() {
  fence_();
  if (needs_recovery_) {
    if (is_only_writer_) clear_leftovers(disk_, dir_, is_lock_exclusive_);
    read_folder();
    needs_recovery_ = false;
    return;
  }
  std::set<std::string> known(contents_.others.begin(), contents_.others.end());
  for (const auto& entry : history()) known.insert(entry.name);
  auto present = disk_.list(dir_);
  std::erase_if(present, names::is_hidden);
  if (!std::ranges::equal(present, known)) changing([&] { read_folder(); });
}

/// A user may have moved the checkpoint away, and left a link or another folder under its name.
bool FolderHome::owns(const Entry& entry) const {
  return disk_.kind(entry.path) == FileKind::folder && is_still_there(disk_, entry);
}

/// A release that knows only format 1 stops at the journal. Else it would take the checkpoints for
/// damaged ones, and go on from an older one.
void FolderHome::keep_out_format_1() {
  if (keeps_out_format_1_) return;
  if (disk_.try_read_text(dir_ / names::journal, limits::text_bytes) !=
      encode_journal(contents_.journal))
    write_journal(contents_.journal);
  keeps_out_format_1_ = true;
}

HomeTier::Staged FolderHome::stage(const Entry& entry, PublishMode mode) {
  const auto& name = entry.name;
  const auto* holder = find_named(history(), name);
  // A download that was killed, or a save that a replaced job has begun since.
  if (!is_lock_exclusive_) clear_if_unfinished(disk_, dir_ / name);
  if (disk_.is_occupied(dir_ / name) && (holder == nullptr || !owns(*holder))) {
    fail(ErrorCode::already_exists, dir_ / name,
         " is in the way, and is no stepkeep checkpoint; move it, or use another name");
  }
  if (entry.manifest.version > 1) keep_out_format_1();
  if (mode == PublishMode::supersede) set_aside(name, "a complete save of its step follows");
  needs_recovery_ = true;                                       // Until it is published.
  if (mode != PublishMode::replace) disk_.remove(dir_ / name);  // An empty folder, at most.
  return {commit_->stage(dir_ / name), dir_ / name};
}

void FolderHome::publish(const Path& staged, Entry entry, PublishMode mode) {
  fence_();
  if (mode == PublishMode::replace) disk_.rename(entry.path, replaced_path(dir_, entry.name));
  commit_->publish(staged, entry.checksums, entry.path);
  auto& live = contents_.history;
  std::erase_if(live, [&](const Entry& old) { return old.name == entry.name; });
  std::erase(contents_.others, entry.name);
  const auto place = std::ranges::upper_bound(live, entry, is_older);
  live.insert(place, std::move(entry));
  needs_recovery_ = false;
  if (is_marked_final_) mark_final("");
}

void FolderHome::abandon(const Path& staged) noexcept {
  best_effort([&] {
    // Written in place, the folder may be the new owner's by now.
    if (!names::is_scratch(staged.filename().native())) fence_();
    commit_->abandon(staged);
  });
  best_effort([&] { prepare_to_write(); });
}

void FolderHome::clean_up_after(const std::string& name, PublishMode mode) {
  if (mode != PublishMode::replace) return;
  const auto old = replaced_path(dir_, name);
  changing([&] { commit_->discard(std::span(&old, 1)); });
}

void FolderHome::set_aside(const std::string& name, const std::string& reason) {
  const auto entry = std::ranges::find(contents_.history, name, &Entry::name);
  if (entry == contents_.history.end()) return;
  move_aside(*entry, reason);
  contents_.history.erase(entry);
}

void FolderHome::move_aside(Entry entry, const std::string& reason) {
  changing([&] {
    if (!owns(entry)) return;
    const auto aside = dir_ / names::set_aside;
    if (disk_.kind(aside) == FileKind::link) {
      fail(ErrorCode::already_exists, aside, " is a link, where stepkeep needs a folder; move it");
    }
    disk_.ensure_folder(aside);
    const auto place = free_place(disk_, aside, entry.name);
    commit_->move(entry.path, place);
    report_({Event::Kind::set_aside, entry.step(), place, reason});
    entry.path = place;
    contents_.set_aside.push_back(std::move(entry));
  });
}

void FolderHome::restore_set_aside(Journal journal) {
  // On a full disk, `lock` has only guessed that folders can be renamed.
  if (can_replace_) use_commit_mode(probe_commit_mode(disk_, dir_, CommitMode::automatic));
  write_journal(std::move(journal));
  changing([&] { read_folder(); });
}

void FolderHome::move_back_returning() {
  for (auto& entry : contents_.history) {
    if (entry.path.parent_path() != dir_ / names::set_aside) continue;
    const auto place = free_place(disk_, dir_, entry.name);
    commit_->move(entry.path, place);
    entry.path = place;
    entry.name = place.filename();
  }
  auto journal = contents_.journal;
  journal.returning.clear();
  write_journal(std::move(journal));
}

void FolderHome::remove(const History& entries) {
  std::set<Path> gone;
  std::vector<Path> folders;
  std::vector<Event> events;
  for (const auto& entry : entries) {
    gone.insert(entry.path);
    if (!owns(entry)) continue;
    folders.push_back(entry.path);
    events.push_back({.kind = Event::Kind::pruned, .step = entry.step(), .path = entry.path});
  }
  changing([&] { commit_->discard(folders); });
  for (const auto& event : events) report_(event);
  for (auto* group : {&contents_.history, &contents_.set_aside}) {
    std::erase_if(*group, [&](const Entry& entry) { return gone.contains(entry.path); });
  }
}

bool FolderHome::shed(const Shedding& plan) {
  const auto entry = std::ranges::find(contents_.history, plan.entry.path, &Entry::path);
  if (entry == contents_.history.end() || !owns(*entry)) return false;
  changing([&] {
    stepkeep::shed(disk_, plan, fence_);
    auto now = read_entry(disk_, entry->path);
    if (!now || now->problem) fail(ErrorCode::io, entry->path, " has changed while it was shed");
    now->name = entry->name;
    now->manifest.metrics = entry->manifest.metrics;
    *entry = std::move(*now);
  });
  return true;
}

void FolderHome::separate(const Entry& older, const Entry& newer) {
  auto files = files_to_copy(older);
  std::erase_if(files, [&](const FileToCopy& file) {
    const auto theirs = newer.checksums.find(file.name);
    return theirs == newer.checksums.end() || theirs->second != file.digest ||
           !disk_.is_same_file(older.path / file.name, newer.path / file.name);
  });
  if (files.empty() || !owns(older)) return;
  fence_();
  const auto scratch = dir_ / names::scratch();
  const OnExit tidy([&] { best_effort([&] { disk_.remove_scratch(scratch); }); });
  copy_files(files, disk_, older.path, disk_, scratch);
  fence_();
  for (const auto& file : files) disk_.rename_over(scratch / file.name, older.path / file.name);
  disk_.sync_folder(older.path);
}

Path FolderHome::add_export(Disk source, const Entry& entry) {
  const auto exports = dir_ / names::exports;
  for (const auto& held : read_exports(disk_, dir_, {})) {
    if (held.manifest.id == entry.manifest.id) return {};
  }
  auto place = free_place(disk_, exports, entry.name);
  const auto mode = can_replace_ ? CommitMode::rename : CommitMode::marker;
  FolderTier::publish_export(disk_, place, mode, [&](const Path& staged) {
    copy_files(files_to_copy(entry), source, entry.path, disk_, staged);
    return entry;
  });
  return place;
}

void FolderHome::write_journal(Journal journal) {
  changing([&] {
    if (!is_only_writer_) clear_journal_draft(disk_, dir_);
    disk_.replace_file(dir_ / names::journal, encode_journal(journal));
  });
  contents_.journal = std::move(journal);
}

void FolderHome::write_pointer(const std::string& pointer, const Entry& latest) {
  const auto path = dir_ / pointer;
  const auto text = encode_pointer(path, latest.name, latest.step());
  std::string old_text;
  best_effort([&] { old_text = disk_.read_text(path, limits::typed_bytes); });
  if (old_text != text) changing([&] { disk_.replace_file(path, text); });
}

}  // namespace stepkeep
