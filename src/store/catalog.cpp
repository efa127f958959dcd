#include "store/catalog.hpp"

#include <algorithm>

#include "fail.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

/// A file's text, or the damage that keeps it from being read.
struct Text {
  std::string text;
  std::optional<Error> damage;

  Text(Disk disk, const Path& path) {
    try {
      text = disk.read_text(path, limits::text_bytes);
    } catch (const Error& error) {
      if (!is_absent(error) && !is_damage(error.code())) throw;
      damage =
          is_absent(error) ? Error(ErrorCode::file_list_mismatch, cat(path, " is missing")) : error;
    }
  }

  [[nodiscard]] std::string_view get() const {
    if (damage) throw Error(*damage);
    return text;
  }

  bool operator==(const Text& other) const { return text == other.text; }
};

void require_same_files(const Entry& entry) {
  std::vector<std::string> unshared;
  for (const auto& [file, size] : entry.manifest.files) {
    if (!entry.checksums.contains(file)) unshared.push_back(file);
  }
  for (const auto& [file, digest] : entry.checksums) {
    if (file != names::manifest && !entry.manifest.files.contains(file)) unshared.push_back(file);
  }
  if (!unshared.empty()) {
    fail(ErrorCode::file_list_mismatch, entry.path / names::checksums, " and ", names::manifest,
         " list different files: ", join(unshared));
  }
}

void parse_into(Entry& entry, const Text& manifest, const Text& checksums) {
  const auto manifest_path = entry.path / names::manifest;
  const auto checksums_path = entry.path / names::checksums;
  entry.checksums = parse_checksums(checksums.get(), checksums_path.native());
  const auto digest = entry.checksums.find(names::manifest);
  if (digest == entry.checksums.end()) {
    fail(ErrorCode::file_list_mismatch, checksums_path, " does not list ", names::manifest);
  }
  if (digest->second != sha256(manifest.get())) {
    fail(ErrorCode::checksum_mismatch, manifest_path, " does not have the checksum that ",
         names::checksums, " records");
  }
  entry.manifest = parse_manifest(manifest.get(), manifest_path.native());
  entry.manifest_bytes = manifest.text.size();
  require_same_files(entry);
}

/// Either file alone can vouch for a folder whose other one is destroyed. Another tool's intact
/// manifest.json and SHA256SUMS do not.
bool is_ours(const Text& manifest, const Text& checksums) {
  if (looks_like_manifest(manifest.text)) return true;
  const auto line = cat("  ", names::manifest, '\n');
  return checksums.text.find(line) != std::string::npos &&
         checksums.text.find(sha256(manifest.text) + line) == std::string::npos;
}

History read_history(Disk disk, const Path& dir, std::vector<std::string>& others) {
  History history;
  const auto listing = disk.list(dir);
  for (const auto& name : listing) {
    std::string_view visible = name;
    if (visible.starts_with(names::replaced_prefix)) {
      // It counts under its old name until its replacement is there.
      visible.remove_prefix(names::replaced_prefix.size());
      if (std::ranges::binary_search(listing, visible)) continue;
    }
    if (names::is_hidden(visible)) continue;
    auto entry =
        disk.kind(dir / name) == FileKind::folder ? read_entry(disk, dir / name) : std::nullopt;
    if (entry) {
      entry->name = visible;
      history.push_back(std::move(*entry));
    } else {
      others.push_back(name);
    }
  }
  if (history.empty() && !others.empty() && disk.list(dir) != listing) {
    // A live writer has pruned what was listed, so it has published something that was not.
    others.clear();
    return read_history(disk, dir, others);
  }
  std::ranges::sort(history, is_older);
  return history;
}

std::optional<Journal> try_read_journal(Disk disk, const Path& path) {
  const auto text = disk.try_read_text(path, limits::text_bytes);
  return text ? std::optional(parse_journal(*text, path.native())) : std::nullopt;
}

Journal read_journal(Disk disk, const Path& dir) {
  try {
    return try_read_journal(disk, dir / names::journal).value_or(Journal{});
  } catch (const Error& error) {
    if (!is_damage(error.code())) throw;
    if (auto draft = try_read_journal(disk, dir / names::draft(names::journal))) return *draft;
    fail(error.code(), error.what(), ". It records rollbacks and metrics that came after a save; ",
         "delete it to go on without them");
  }
}

}  // namespace

std::optional<Entry> read_entry(Disk disk, const Path& folder) {
  const Text manifest(disk, folder / names::manifest);
  const Text checksums(disk, folder / names::checksums);
  if (!is_ours(manifest, checksums)) return std::nullopt;
  const auto name = (folder.has_filename() ? folder : folder.parent_path()).filename().string();
  try {
    Entry entry{.path = folder, .name = name};
    parse_into(entry, manifest, checksums);
    return entry;
  } catch (const Error& error) {
    if (is_damage(error.code()) && disk.exists(folder / names::unfinished)) return std::nullopt;
    // A live writer may have finished, replaced or pruned it between the two reads.
    const bool is_steady = Text(disk, folder / names::manifest) == manifest &&
                           Text(disk, folder / names::checksums) == checksums;
    if (!is_steady) return read_entry(disk, folder);
    return Entry{.path = folder, .name = name, .problem = error};
  }
}

bool is_still_there(Disk disk, const Entry& entry) {
  const auto now = read_entry(disk, entry.path);
  return now && (now->problem || now->manifest.id == entry.manifest.id);
}

void apply_journal(History found, Catalog& catalog) {
  for (auto& entry : found) {
    if (entry.manifest.is_export) {
      catalog.others.push_back(entry.name);
      catalog.exports.push_back(std::move(entry));
      continue;
    }
    const auto late = catalog.journal.late_metrics.find(entry.manifest.id);
    if (late != catalog.journal.late_metrics.end()) {
      for (const auto& [name, value] : late->second) entry.manifest.metrics[name] = value;
    }
    (is_abandoned(entry, catalog.journal.forks) ? catalog.abandoned : catalog.history)
        .push_back(std::move(entry));
  }
}

Catalog read_catalog(Disk disk, const Path& dir) {
  Catalog catalog;
  auto found = read_history(disk, dir, catalog.others);
  catalog.journal = read_journal(disk, dir);
  apply_journal(std::move(found), catalog);
  if (disk.kind(dir / names::set_aside) == FileKind::folder) {
    std::vector<std::string> others;
    catalog.set_aside = read_history(disk, dir / names::set_aside, others);
  }
  return catalog;
}

Catalog read_run_or_exports(Disk disk, const Path& dir) {
  auto catalog = read_catalog(disk, dir);
  const bool is_a_run = !catalog.is_empty() || disk.exists(dir / names::lock);
  if (!is_a_run) catalog.history = std::exchange(catalog.exports, {});
  return catalog;
}

History read_exports(Disk disk, const Path& dir, const Catalog& catalog) {
  auto exports = catalog.exports;
  std::vector<std::string> others;
  std::ranges::move(read_history(disk, dir / names::exports, others), std::back_inserter(exports));
  return exports;
}

Retention recorded_retention(const History& history) {
  return history.empty() ? Retention{} : history.back().manifest.retention;
}

CheckpointInfo describe(const Entry& entry) {
  CheckpointInfo info;
  info.path = entry.path;
  info.step = entry.step();
  info.generation = entry.manifest.generation;
  info.tag = entry.manifest.tag;
  info.created_at = entry.manifest.created_at;
  info.bytes = entry.manifest.bytes();
  info.metrics = entry.manifest.metrics;
  for (const auto& [name, item] : entry.manifest.items) info.items.push_back(name);
  info.unhealthy = entry.manifest.unhealthy;
  if (entry.problem) info.damage = entry.problem->what();
  return info;
}

std::vector<CheckpointInfo> describe(const Catalog& catalog, const Retention& rules) {
  std::vector<CheckpointInfo> infos;
  const auto* latest = newest_healthy(catalog.history);
  const auto best = ranked(catalog.history, rules);
  for (const auto* group : {&catalog.history, &catalog.abandoned, &catalog.set_aside}) {
    for (const auto& entry : *group) {
      auto& info = infos.emplace_back(describe(entry));
      info.latest = &entry == latest;
      info.best = !best.empty() && &entry == best.front();
      info.set_aside = group != &catalog.history;
    }
  }
  return infos;
}

Json to_json(const CheckpointInfo& info) {
  const auto& path = info.path.native();
  return {{"step", info.step < 0 ? Json() : Json(info.step)},
          {"path", is_utf8(path) ? path : printable(path)},
          {"generation", info.generation},
          {"tag", or_null(info.tag)},
          {"created_at", or_null(info.created_at)},
          {"bytes", info.bytes},
          {"metrics", encode_metrics(info.metrics)},
          {"items", boost::json::array(info.items.begin(), info.items.end())},
          {"unhealthy", or_null(info.unhealthy)},
          {"damage", or_null(info.damage)},
          {"latest", info.latest},
          {"best", info.best},
          {"set_aside", info.set_aside}};
}

}  // namespace stepkeep
