#include "store/nodes/node_folder.hpp"

#include "format/names.hpp"
#include "store/checkpoint/read_entry.hpp"

namespace stepkeep {
namespace {

std::string sign_of(const std::string& attempt) { return cat(".rank-", attempt, '-'); }

}  // namespace

NodeFolder::NodeFolder(Disk disk, const Path& local_dir, std::string_view run)
    : disk_(disk), path_(local_dir / cat("stepkeep-", short_digest(run))) {}

std::string NodeFolder::name_for(const LocalSeries& series, Step step) {
  return cat(series.id, '.', names::Pattern("{step:019d}").format(step), '.', names::random_id());
}

Step NodeFolder::step_of(std::string_view name) {
  const auto parts = split(name, '.');
  return parts.size() == 3 ? parse_digits(parts[1]).value_or(-1) : -1;
}

std::set<std::string> NodeFolder::saves_of(const LocalSeries& series) const {
  std::set<std::string> saves;
  best_effort([&] {
    for (const auto& name : disk_.list(path_)) {
      if (name.starts_with(series.id + '.') && step_of(name) >= 0 && names::is_inner_path(name))
        saves.insert(name);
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

FileNames NodeFolder::share_of(const Entry& entry, std::size_t first, std::size_t count) const {
  FileNames share;
  for (std::size_t place = 0; const auto& name : disk_.walk(entry.path, Links::keep).files) {
    if (entry.manifest.files.contains(name) && place++ % count == first) share.insert(name);
  }
  return share;
}

void NodeFolder::keep_only(const std::string& name) const {
  for (const auto& other : disk_.list(path_)) {
    if (other != name) disk_.remove_scratch(path_ / other);
  }
  if (name.empty()) disk_.remove(path_);
}

}  // namespace stepkeep
