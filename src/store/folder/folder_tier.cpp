#include "store/folder/folder_tier.hpp"

#include <algorithm>
#include <set>

#include "base/fail.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "format/pointer.hpp"
#include "store/folder/recovery.hpp"
#include "store/folder/writer_lock.hpp"

namespace stepkeep {
namespace {

bool is_out_of_space(const Error& error) {
  return error.cause() == std::errc::no_space_on_device || error.cause().value() == EDQUOT;
}

/// Follows the holder's name in the lock file.
constexpr std::string_view final_mark = "\nfinished with ";

/// `name` in `folder`, with a number after it if that is taken.
Path free_place(Disk disk, const Path& folder, const std::string& name) {
  auto place = folder / name;
  for (int copy = 2; disk.exists(place); ++copy) place = folder / cat(name, '.', copy);
  return place;
}

class IncomingFolderFile final : public IncomingFile {
 public:
  IncomingFolderFile(Disk disk, Path path) : disk_(disk), path_(std::move(path)) {}

  void write_in_order(const FilePart& part) override {
    if (!file_) disk_.ensure_folder(path_.parent_path());
    auto& file = file_ ? *file_ : file_.emplace(disk_.create(path_, part.file_bytes));
    file.write(part.bytes);
    if (part.index + 1 < part.count) return;
    file.finish();
    disk_.sync_folder(path_.parent_path());
  }

 private:
  Disk disk_;
  Path path_;
  std::optional<OutputFile> file_;
};

}  // namespace

void FolderTier::lock(CommitMode mode, Purpose purpose) {
  if (!is_locked()) {
    lock_afresh(mode, purpose);
    return;
  }
  prepare_to_write();
  if (purpose == Purpose::train) mark_final("");
}

void FolderTier::lock_afresh(CommitMode mode, Purpose purpose) try {
  disk_.ensure_folder(address());
  const auto finished_with = purpose == Purpose::train ? "" : final_id();
  lock_ = lock_run_folder(disk_, address(), report_);
  if (!finished_with.empty()) mark_final(finished_with);  // Locking has emptied the file.
  clear_leftovers(disk_, address());  // Before the probe, which may need the space.
  mode_ = mode == CommitMode::marker ? mode : CommitMode::rename;
  try {
    mode_ = probe_commit_mode(disk_, address(), mode);
  } catch (const Error& error) {
    if (purpose != Purpose::tidy || !is_out_of_space(error)) throw;
  }
  commit_ = make_commit(disk_, mode_);
  read_folder();
  needs_recovery_ = false;
} catch (...) {
  unlock();
  throw;
}

void FolderTier::unlock() {
  commit_.reset();
  lock_.reset();
  contents_ = {};
}

std::string FolderTier::final_id() {
  const auto note = disk_.try_read_text(address() / names::lock, limits::typed_bytes).value_or("");
  const auto mark = note.rfind(final_mark);
  return mark == std::string::npos ? "" : note.substr(mark + final_mark.size());
}

std::optional<bool> FolderTier::has_writer() { return has_live_writer(disk_, address()); }

void FolderTier::mark_final(const std::string& id) {
  // Only readers that follow the run depend on it, so a full disk is no error.
  best_effort([&] {
    if (!lock_ || id == final_id()) return;
    lock_->write(cat(final_mark, id));
    lock_->sync();
  });
}

void FolderTier::read_part(const Path& file, std::uint64_t offset, std::span<std::byte> out) {
  disk_.open(file).read(offset, out);
}

std::unique_ptr<IncomingFile> FolderTier::receive(const Path& file) {
  return std::make_unique<IncomingFolderFile>(disk_, file);
}

/// Runs `change`, and leaves the folder marked for recovery if it throws.
template <class Change>
void FolderTier::changing(const Change& change) {
  const bool before = std::exchange(needs_recovery_, true);
  change();
  needs_recovery_ = before;
}

void FolderTier::read_folder() {
  contents_ = read_catalog(disk_, address());
  for (const auto& entry : history()) {
    if (entry.problem && !is_damage(entry.problem->code())) throw Error(*entry.problem);
  }
  for (auto& entry : std::exchange(contents_.abandoned, {})) {
    move_aside(std::move(entry), "it was abandoned by an earlier rollback or fallback");
  }
  if (!contents_.journal.returning.empty()) move_back_returning();
}

void FolderTier::prepare_to_write() {
  if (needs_recovery_) {
    clear_leftovers(disk_, address());
    read_folder();
    needs_recovery_ = false;
    return;
  }
  std::set<std::string> known(contents_.others.begin(), contents_.others.end());
  for (const auto& entry : history()) known.insert(entry.name);
  auto present = disk_.list(address());
  std::erase_if(present, names::is_hidden);
  if (!std::ranges::equal(present, known)) changing([&] { read_folder(); });
}

/// A user may have moved the checkpoint away, and left a link or another folder under its name.
bool FolderTier::owns(const Entry& entry) const {
  return disk_.kind(entry.path) == FileKind::folder && is_still_there(disk_, entry);
}

bool FolderTier::is_foreign(const std::string& name) const {
  const auto kind = disk_.kind(address() / name);
  const auto* entry = find_named(history(), name);
  if (kind == FileKind::absent || (entry != nullptr && owns(*entry))) return false;
  return kind != FileKind::folder || !disk_.list(address() / name).empty();
}

Path FolderTier::stage(const Entry& entry, PublishMode mode) {
  const auto& name = entry.name;
  if (is_foreign(name)) {
    fail(ErrorCode::already_exists, address() / name,
         " is in the way, and is no stepkeep checkpoint; ", "move it, or use another name");
  }
  if (mode == PublishMode::supersede) set_aside(name, "a complete save of its step follows");
  needs_recovery_ = true;                                            // Until it is published.
  if (mode != PublishMode::replace) disk_.remove(address() / name);  // An empty folder, at most.
  return commit_->stage(address() / name);
}

void FolderTier::publish(const Path& staged, Entry entry, PublishMode mode) {
  if (mode == PublishMode::replace) disk_.rename(entry.path, replaced_path(address(), entry.name));
  commit_->publish(staged, encode_checksums(entry.checksums), entry.path);
  auto& live = contents_.history;
  std::erase_if(live, [&](const Entry& old) { return old.name == entry.name; });
  std::erase(contents_.others, entry.name);
  const auto place = std::ranges::upper_bound(live, entry, is_older);
  live.insert(place, std::move(entry));
  needs_recovery_ = false;
}

void FolderTier::abandon(const Path& staged) noexcept {
  best_effort([&] { commit_->abandon(staged); });
  best_effort([&] { prepare_to_write(); });
}

void FolderTier::remove_replaced(const std::string& name) {
  const auto old = replaced_path(address(), name);
  changing([&] { commit_->discard(std::span(&old, 1)); });
}

void FolderTier::set_aside(const std::string& name, const std::string& reason) {
  const auto entry = std::ranges::find(contents_.history, name, &Entry::name);
  if (entry == contents_.history.end()) return;
  move_aside(*entry, reason);
  contents_.history.erase(entry);
}

void FolderTier::move_aside(Entry entry, const std::string& reason) {
  changing([&] {
    if (!owns(entry)) return;
    const auto aside = address() / names::set_aside;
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

void FolderTier::restore_set_aside(const Rollback& undo) {
  if (mode_ == CommitMode::rename) {  // On a full disk, `lock` has only guessed that.
    mode_ = probe_commit_mode(disk_, address(), CommitMode::automatic);
    commit_ = make_commit(disk_, mode_);
  }
  auto journal = contents_.journal;
  journal.rollbacks.push_back(undo);
  journal.returning = {undo.restored.begin(), undo.restored.end()};
  write_journal(std::move(journal));
  changing([&] { read_folder(); });
}

void FolderTier::move_back_returning() {
  for (auto& entry : contents_.history) {
    if (entry.path.parent_path() != address() / names::set_aside) continue;
    const auto place = free_place(disk_, address(), entry.name);
    commit_->move(entry.path, place);
    entry.path = place;
    entry.name = place.filename();
  }
  auto journal = contents_.journal;
  journal.returning.clear();
  write_journal(std::move(journal));
}

void FolderTier::remove(const History& entries) {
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

void FolderTier::write_journal(Journal journal) {
  changing([&] { disk_.replace_file(address() / names::journal, encode_journal(journal)); });
  contents_.journal = std::move(journal);
}

void FolderTier::write_pointer(const std::string& pointer, const Entry& latest) {
  const auto path = address() / pointer;
  const auto text = encode_pointer(path, latest.name, latest.step());
  std::string old_text;
  best_effort([&] { old_text = disk_.read_text(path, limits::typed_bytes); });
  if (old_text != text) changing([&] { disk_.replace_file(path, text); });
}

Entry FolderTier::publish_export(Disk disk, const Path& destination, CommitMode mode,
                                 const std::function<Entry(const Path& staged)>& write) {
  const bool is_in_bucket = names::is_address(destination);
  if (!is_in_bucket) disk.ensure_folder(destination.parent_path());
  const auto commit =
      make_commit(disk, is_in_bucket ? CommitMode::marker
                                     : probe_commit_mode(disk, destination.parent_path(), mode));
  const auto staged = commit->stage(destination);
  try {
    auto lock = lock_staged_folder(disk, staged);
    auto entry = write(staged);
    lock.reset();
    if (staged != destination) disk.remove(staged / names::unfinished);
    commit->publish(staged, encode_checksums(entry.checksums), destination);
    return entry;
  } catch (...) {
    best_effort([&] { commit->abandon(staged); });
    throw;
  }
}

}  // namespace stepkeep
