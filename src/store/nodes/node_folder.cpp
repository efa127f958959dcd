#include "store/nodes/node_folder.hpp"

#include "format/limits.hpp"
#include "format/names.hpp"
#include "store/checkpoint/read_entry.hpp"

namespace stepkeep {
namespace {

std::string sign_of(const std::string& attempt) { return cat(".rank-", attempt, '-'); }

/// Empty unless `name` is that of a note.
std::optional<std::int64_t> job_of(std::string_view name) {
  if (!name.starts_with(names::note_prefix)) return std::nullopt;
  return parse_digits(name.substr(names::note_prefix.size()));
}

std::optional<std::int64_t> last_job_of(const std::vector<std::string>& listing) {
  std::optional<std::int64_t> last;
  for (const auto& name : listing) last = std::max(last, job_of(name));
  return last;
}

}  // namespace

NodeFolder::NodeFolder(Disk disk, const Path& local_dir, std::string_view run)
    : NodeFolder(disk, local_dir / cat(names::node_folder_prefix, short_digest(run))) {}

std::vector<NodeFolder> NodeFolder::neighbours() const {
  std::vector<NodeFolder> others;
  best_effort([&] {
    for (const auto& name : disk_.list(path_.parent_path())) {
      const auto other = path_.parent_path() / name;
      if (other != path_ && name.starts_with(names::node_folder_prefix) &&
          name.size() == path_.filename().native().size() && disk_.kind(other) == FileKind::folder)
        others.push_back({disk_, other});
    }
  });
  return others;
}

std::string NodeFolder::name_for(const Manifest& save) {
  return cat(save.lineage.branch.id, '.', names::Pattern("{step:019d}").format(save.step), '.',
             save.id);
}

Step NodeFolder::step_of(std::string_view name) {
  const auto parts = split(name, '.');
  return parts.size() == 3 ? parse_digits(parts[1]).value_or(-1) : -1;
}

std::set<std::string> NodeFolder::saves() const {
  std::set<std::string> saves;
  best_effort([&] {
    for (const auto& name : disk_.list(path_)) {
      if (step_of(name) >= 0 && names::is_inner_path(name)) saves.insert(name);
    }
  });
  return saves;
}

void NodeFolder::sign_in(const std::string& attempt, int rank) const {
  best_effort([&] {
    create();
    disk_.make_folder(path_ / cat(sign_of(attempt), rank));
  });
}

int NodeFolder::lowest_signed_in(const std::string& attempt, int rank) const {
  const auto sign = sign_of(attempt);
  std::int64_t lowest = rank;
  best_effort([&] {
    for (const auto& name : disk_.list(path_)) {
      if (name.starts_with(sign))
        lowest = std::min(lowest, parse_digits(name.substr(sign.size())).value_or(rank));
    }
  });
  return static_cast<int>(lowest);
}

void NodeFolder::sign_out(const std::string& attempt, int rank) const {
  best_effort([&] { disk_.remove(path_ / cat(sign_of(attempt), rank)); });
}

std::optional<Entry> NodeFolder::entry_of(const std::string& name) const {
  std::optional<Entry> entry;
  best_effort([&] { entry = read_entry(disk_, path_ / name); });
  if (!entry || entry->problem) return std::nullopt;
  entry->tier = Entry::local_tier;
  return entry;
}

FileNames NodeFolder::share_of(const std::string& save, std::size_t first,
                               std::size_t count) const {
  FileNames share;
  if (!disk_.exists(path_ / save)) return share;
  for (std::size_t place = 0; const auto& name : disk_.walk(path_ / save, Links::keep).files) {
    if (name != names::manifest && names::is_inner_path(name) && place++ % count == first)
      share.insert(name);
  }
  return share;
}

std::optional<OutputFile> NodeFolder::take(const Note& note, const std::string& kept) const {
  create();
  for (const auto& name : disk_.list(path_)) {
    if (name != kept) disk_.remove_scratch(path_ / name);
  }
  const auto path = path_ / cat(names::note_prefix, note.job);
  std::optional<OutputFile> held;
  best_effort([&] { held = disk_.lock(path); });
  disk_.overwrite_file(path, note.run_id + '\n' + note.dir.native());
  return held;
}

std::optional<NodeFolder::Note> NodeFolder::note() const {
  const auto job = last_job_of(disk_.list(path_));
  if (!job) return std::nullopt;
  const auto path = path_ / cat(names::note_prefix, *job);
  if (disk_.file_system().is_locked(path) == true) return Note{.job = *job, .is_held = true};
  const auto text = disk_.read_text(path, limits::typed_bytes);
  const auto end = text.find('\n');
  if (end == std::string::npos) return std::nullopt;
  return Note{.job = *job, .run_id = text.substr(0, end), .dir = text.substr(end + 1)};
}

void NodeFolder::keep_only(const std::string& kept, std::int64_t job) const {
  const auto listing = disk_.list(path_);
  if (last_job_of(listing) > job) return;
  for (const auto& name : listing) {
    if (name != kept && step_of(name) >= 0) disk_.remove_scratch(path_ / name);
  }
}

void NodeFolder::adopt(const NodeFolder& other) const {
  create();
  for (const auto& name : other.saves()) disk_.rename(other.path_ / name, path_ / name);
}

}  // namespace stepkeep
