#include "store/catalog.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "policy/lineage.hpp"

namespace stepkeep {
namespace {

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
      entry->stays_in_place = !disk.traits(dir).has_folders;
      entry->name = entry->stays_in_place ? names::without_spare_mark(visible, entry->manifest.id)
                                          : std::string(visible);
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

/// In set-aside/, a name that was taken has got a number.
std::string name_while_live(const Entry& entry) {
  const auto numbered = entry.manifest.folder + '.';
  const bool has_number =
      entry.name.starts_with(numbered) && parse_digits(entry.name.substr(numbered.size()));
  return has_number ? entry.manifest.folder : entry.name;
}

/// Moves the entries that pass `test` to the end of `to`.
void move_if(History& from, History& to, const auto& test) {
  const auto rest = std::ranges::stable_partition(from, std::not_fn(test));
  std::ranges::move(rest, std::back_inserter(to));
  from.erase(rest.begin(), rest.end());
}

void abandon_other_lines(Catalog& catalog) {
  std::map<std::string, Entry> tips;
  // Such a save would compete by its step, though a later job has seen it and turned it down.
  move_if(catalog.history, catalog.abandoned, [&](const Entry& entry) {
    return entry.manifest.lineage.is_offline && is_passed_over(entry, catalog.journal);
  });
  for (const auto& run_id : runs_in(catalog.history))
    tips.emplace(run_id, *tip_of(catalog.history, run_id));
  move_if(catalog.history, catalog.abandoned, [&](const Entry& entry) {
    return !entry.problem && !is_on_line_of(entry, tips.at(entry.manifest.run_id));
  });
}

}  // namespace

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

void settle(Catalog& catalog) {
  auto& [history, abandoned, set_aside, exports, journal, others] = catalog;
  std::ranges::move(std::exchange(abandoned, {}), std::back_inserter(history));
  move_if(set_aside, history, [](const Entry& entry) { return entry.stays_in_place; });
  // An undo is committed by the journal, before any folder has moved.
  const auto returning = find_set_aside(catalog, journal.returning);
  std::ranges::copy(returning, std::back_inserter(history));
  for (auto& entry : history) {
    const auto late = journal.late_metrics.find(entry.manifest.id);
    if (late == journal.late_metrics.end()) continue;
    for (const auto& [name, value] : late->second) entry.manifest.metrics[name] = value;
  }
  std::ranges::sort(history, is_older);

  move_if(history, abandoned,
          [&](const Entry& entry) { return is_abandoned(entry, catalog.journal.rollbacks); });
  abandon_other_lines(catalog);
  move_if(history, abandoned,
          [&](const Entry& entry) { return is_passed_over(entry, catalog.journal); });
  std::ranges::sort(abandoned, is_older);

  for (const auto& entry : returning) {
    const auto is_it = [&](const Entry& each) { return each.path == entry.path; };
    if (std::erase_if(abandoned, is_it) == 0) std::erase_if(set_aside, is_it);
  }
}

std::string passed_over_key(const Entry& entry) {
  return cat(entry.path.filename(), ' ', entry.manifest.id);
}

bool is_passed_over(const Entry& entry, const Journal& journal) {
  return entry.stays_in_place && journal.passed_over.contains(passed_over_key(entry));
}

Catalog read_catalog(Disk disk, const Path& dir) {
  Catalog catalog;
  catalog.history = read_history(disk, dir, catalog.others);
  move_if(catalog.history, catalog.exports,
          [](const Entry& entry) { return entry.manifest.is_export; });
  for (const auto& entry : catalog.exports) catalog.others.push_back(entry.name);
  catalog.journal = read_journal(disk, dir);
  if (disk.kind(dir / names::set_aside) == FileKind::folder) {
    std::vector<std::string> others;
    catalog.set_aside = read_history(disk, dir / names::set_aside, others);
    // Also where a folder has been copied into a bucket, these never count as live by themselves.
    for (auto& entry : catalog.set_aside) entry.stays_in_place = false;
  }
  settle(catalog);
  return catalog;
}

History find_set_aside(const Catalog& catalog, const std::set<std::string>& ids) {
  if (ids.empty()) return {};
  // Of two copies, the one with the higher number was set aside last. The other may be damaged.
  auto candidates = catalog.set_aside;
  std::ranges::sort(candidates, std::greater(),
                    [](const Entry& entry) { return std::pair(entry.name.size(), entry.name); });
  candidates.insert(candidates.begin(), catalog.abandoned.begin(), catalog.abandoned.end());
  std::set<std::pair<std::string, std::string>> seen;
  for (const auto& entry : catalog.history) seen.emplace(entry.manifest.id, entry.name);
  History found;
  for (auto& entry : candidates) {
    if (entry.problem || !ids.contains(entry.manifest.id)) continue;
    entry.name = name_while_live(entry);
    if (seen.emplace(entry.manifest.id, entry.name).second) found.push_back(std::move(entry));
  }
  std::ranges::sort(found, is_older);
  return found;
}

History read_exports(Disk disk, const Path& dir, const Catalog& catalog) {
  auto exports = catalog.exports;
  std::vector<std::string> others;
  std::ranges::move(read_history(disk, dir / names::exports, others), std::back_inserter(exports));
  return exports;
}

std::int64_t generation_of(const Catalog& catalog) {
  auto highest = catalog.history.empty() ? 0 : catalog.history.back().manifest.generation;
  for (const auto& rollback : catalog.journal.rollbacks)
    highest = std::max(highest, rollback.generation);
  return highest;
}

std::int64_t last_job_in(const Catalog& catalog) {
  auto last = catalog.journal.local ? catalog.journal.local->job : 0;
  for (const auto* group : {&catalog.history, &catalog.abandoned, &catalog.set_aside}) {
    for (const auto& entry : *group) last = std::max(last, entry.manifest.lineage.branch.job);
  }
  return last;
}

std::set<std::string> runs_in(const Catalog& catalog) {
  auto runs = runs_in(catalog.history);
  runs.merge(runs_in(catalog.abandoned));
  runs.merge(runs_in(catalog.set_aside));
  return runs;
}

SavingCost cost_of(const Catalog& catalog, const std::string& run_id) {
  SavingCost last;
  for (const auto* group : {&catalog.history, &catalog.abandoned, &catalog.set_aside}) {
    for (const auto& entry : *group) {
      if (entry.manifest.run_id == run_id && entry.manifest.cost.saves > last.saves)
        last = entry.manifest.cost;
    }
  }
  return last;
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
  info.shed = entry.is_shed();
  if (entry.problem) info.damage = entry.problem->what();
  return info;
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
          {"set_aside", info.set_aside},
          {"shed", info.shed}};
}

}  // namespace stepkeep
