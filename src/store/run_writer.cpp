#include "store/run_writer.hpp"

#include <algorithm>
#include <set>

#include "fail.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "format/pointer.hpp"
#include "store/recovery.hpp"
#include "store/writer_lock.hpp"

namespace stepkeep {
namespace {

bool is_out_of_space(const Error& error) {
  return error.cause() == std::errc::no_space_on_device || error.cause().value() == EDQUOT;
}

}  // namespace

RunWriter::RunWriter(Disk disk, Path dir, CommitMode mode, Purpose purpose, Listener report)
    : disk_(disk),
      dir_(std::move(dir)),
      report_(std::move(report)),
      mode_(mode == CommitMode::marker ? mode : CommitMode::rename) {
  disk_.ensure_folder(dir_);
  lock_ = lock_run_folder(disk_, dir_, report_);
  clear_leftovers(disk_, dir_);  // Before the probe, which may need the space.
  try {
    mode_ = probe_commit_mode(disk_, dir_, mode);
  } catch (const Error& error) {
    if (purpose == Purpose::train || !is_out_of_space(error)) throw;
  }
  commit_ = make_commit(disk_, mode_);
  read_folder();
}

/// Runs `change`, and leaves the folder marked for recovery if it throws.
template <class Change>
void RunWriter::changing(const Change& change) {
  const bool before = std::exchange(is_half_done_, true);
  change();
  is_half_done_ = before;
}

void RunWriter::read_folder() {
  catalog_ = read_catalog(disk_, dir_);
  for (const auto& entry : history()) {
    if (entry.problem && !is_damage(entry.problem->code())) throw Error(*entry.problem);
  }
  for (auto& entry : std::exchange(catalog_.abandoned, {})) {
    move_aside(std::move(entry), "it was abandoned by an earlier rollback or fallback");
  }
}

void RunWriter::refresh() {
  if (is_half_done_) {
    clear_leftovers(disk_, dir_);
    read_folder();
    is_half_done_ = false;
    return;
  }
  std::set<std::string> known(catalog_.others.begin(), catalog_.others.end());
  for (const auto& entry : history()) known.insert(entry.name);
  auto present = disk_.list(dir_);
  std::erase_if(present, names::is_hidden);
  if (!std::ranges::equal(present, known)) changing([&] { read_folder(); });
}

std::int64_t RunWriter::generation() const {
  const auto& forks = catalog_.journal.forks;
  auto highest = forks.empty() ? 0 : forks.back().generation;
  for (const auto* side : {&catalog_, &mirrored_}) {
    if (!side->history.empty())
      highest = std::max(highest, side->history.back().manifest.generation);
  }
  return highest;
}

void RunWriter::know_mirror(Catalog remote) {
  mirrored_ = std::move(remote);
  auto forks = join_journals(catalog_.journal, mirrored_.journal).forks;
  if (forks == catalog_.journal.forks) return;
  write_journal({.forks = std::move(forks), .late_metrics = catalog_.journal.late_metrics});
  changing([&] { read_folder(); });
}

/// A user may have moved the checkpoint away, and left a link or another folder under its name.
bool RunWriter::owns(const Entry& entry) const {
  return disk_.kind(entry.path) == FileKind::folder && is_still_there(disk_, entry);
}

bool RunWriter::is_foreign(const std::string& name) const {
  const auto kind = disk_.kind(dir_ / name);
  const auto* entry = find_named(history(), name);
  if (kind == FileKind::absent || (entry != nullptr && owns(*entry))) return false;
  return kind != FileKind::folder || !disk_.list(dir_ / name).empty();
}

Path RunWriter::stage(const std::string& name, Landing landing) {
  if (is_foreign(name)) {
    fail(ErrorCode::already_exists, dir_ / name, " is in the way, and is no stepkeep checkpoint; ",
         "move it, or use another name");
  }
  if (landing == Landing::supersede) set_aside(name, "a complete save of its step follows");
  is_half_done_ = true;                                        // Until it is published.
  if (landing != Landing::replace) disk_.remove(dir_ / name);  // An empty folder, at most.
  return commit_->stage(dir_ / name);
}

void RunWriter::publish(const Path& staged, Entry entry, Landing landing) {
  if (landing == Landing::replace) disk_.rename(entry.path, replaced_path(dir_, entry.name));
  commit_->publish(staged, encode_checksums(entry.checksums), entry.path);
  auto& live = catalog_.history;
  std::erase_if(live, [&](const Entry& old) { return old.name == entry.name; });
  std::erase(catalog_.others, entry.name);
  const auto place = std::ranges::upper_bound(live, entry, is_older);
  live.insert(place, std::move(entry));
  is_half_done_ = false;
}

void RunWriter::drop_replaced(const std::string& name) {
  const auto old = replaced_path(dir_, name);
  changing([&] { commit_->discard(std::span(&old, 1)); });
}

void RunWriter::fork_at(const Entry& target, const std::map<std::string, std::string>& reasons) {
  auto journal = catalog_.journal;
  journal.forks.push_back({.generation = generation() + 1,
                           .from_generation = target.manifest.generation,
                           .from_step = target.step()});
  journal.forks.back().runs = runs_in(overall().history);
  const auto back_to = cat("rolled back to step ", target.step());
  write_journal(std::move(journal));
  auto& live = catalog_.history;
  while (!live.empty() && is_abandoned(live.back(), catalog_.journal.forks)) {
    const auto reason = reasons.find(live.back().name);
    move_aside(live.back(), reason != reasons.end() ? reason->second : back_to);
    live.pop_back();
  }
}

void RunWriter::set_aside(const std::string& name, const std::string& reason) {
  const auto entry = std::ranges::find(catalog_.history, name, &Entry::name);
  if (entry == catalog_.history.end()) return;
  move_aside(*entry, reason);
  catalog_.history.erase(entry);
}

Path RunWriter::free_place_aside(const std::string& name) const {
  const auto shelf = dir_ / names::set_aside;
  if (disk_.kind(shelf) == FileKind::link) {
    fail(ErrorCode::already_exists, shelf, " is a link, where stepkeep needs a folder; move it");
  }
  disk_.ensure_folder(shelf);
  auto place = shelf / name;
  for (int copy = 2; disk_.exists(place); ++copy) place = shelf / cat(name, '.', copy);
  return place;
}

void RunWriter::move_aside(Entry entry, const std::string& reason) {
  changing([&] {
    if (!owns(entry)) return;
    const auto place = free_place_aside(entry.name);
    commit_->move(entry.path, place);
    report_({Event::Kind::set_aside, entry.step(), place, reason});
    entry.path = place;
    catalog_.set_aside.push_back(std::move(entry));
  });
}

void RunWriter::prune(const std::vector<const Entry*>& entries) {
  std::set<Path> gone;
  std::vector<Path> folders;
  std::vector<Event> events;
  for (const auto* entry : entries) {
    gone.insert(entry->path);
    if (!owns(*entry)) continue;
    folders.push_back(entry->path);
    events.push_back({.kind = Event::Kind::pruned, .step = entry->step(), .path = entry->path});
  }
  changing([&] { commit_->discard(folders); });
  for (const auto& event : events) report_(event);
  for (auto* group : {&catalog_.history, &catalog_.set_aside}) {
    std::erase_if(*group, [&](const Entry& entry) { return gone.contains(entry.path); });
  }
}

bool RunWriter::add_metrics(const std::string& run_id, Step step, const Metrics& metrics) {
  std::map<Entry*, Metrics> updates;
  bool found = false;
  for (auto& entry : catalog_.history) {
    if (entry.step() != step || entry.manifest.run_id != run_id) continue;
    found = true;
    auto merged = metrics;
    merged.insert(entry.manifest.metrics.begin(), entry.manifest.metrics.end());
    if (merged != entry.manifest.metrics) updates[&entry] = std::move(merged);
  }
  if (updates.empty()) return found;

  // Only live checkpoints' metrics are carried over, so that the journal does not grow for ever.
  Journal journal{.forks = catalog_.journal.forks, .late_metrics = {}};
  for (const auto& entry : history()) {
    const auto late = catalog_.journal.late_metrics.find(entry.manifest.id);
    if (late != catalog_.journal.late_metrics.end()) journal.late_metrics.insert(*late);
  }
  for (const auto& [entry, merged] : updates) journal.late_metrics[entry->manifest.id] = merged;
  write_journal(std::move(journal));
  for (const auto& [entry, merged] : updates) entry->manifest.metrics = merged;
  return true;
}

void RunWriter::write_journal(Journal journal) {
  changing([&] { disk_.replace_file(dir_ / names::journal, encode_journal(journal)); });
  catalog_.journal = std::move(journal);
}

void RunWriter::update_pointer(const std::string& pointer) {
  const auto* latest = newest_healthy(history());
  if (pointer.empty() || latest == nullptr) return;
  const auto path = dir_ / pointer;
  const auto text = encode_pointer(path, latest->name, latest->step());
  std::string old_text;
  best_effort([&] { old_text = disk_.read_text(path, limits::typed_bytes); });
  if (old_text != text) changing([&] { disk_.replace_file(path, text); });
}

}  // namespace stepkeep
