#include "store/lookup.hpp"

#include <algorithm>
#include <ranges>

#include "fail.hpp"
#include "format/keywords.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "format/pointer.hpp"

namespace stepkeep {
namespace {

Lookup exactly(const Entry& entry) { return {.candidates = {entry}}; }

Lookup latest_of(const Path& dir, const Catalog& catalog) {
  if (catalog.is_empty()) fail(ErrorCode::not_found, dir, " holds no stepkeep checkpoint");
  if (catalog.history.empty()) {
    fail(ErrorCode::none_usable, "every checkpoint of ", dir, " is set aside. Resume one by its ",
         "path, or clear them with `stepkeep prune --set-aside` to start afresh");
  }
  return {.candidates = catalog.history, .means_latest = true};
}

/// Of several checkpoints of one step, the newest, and a complete one before a partial one.
const Entry* find_step(const History& history, Step step) {
  const Entry* found = nullptr;
  for (const auto& entry : history) {
    if (entry.step() != step) continue;
    if (found == nullptr || found->manifest.partial || !entry.manifest.partial) found = &entry;
  }
  return found;
}

[[noreturn]] void fail_to_find(const Path& dir, const History& history, const std::string& which) {
  std::vector<std::string> present;
  for (const auto& entry : std::views::reverse(history)) {
    present.push_back(cat(entry.name, entry.problem ? " (damaged)" : ""));
  }
  fail(ErrorCode::not_found, quote(which), " is no step, tag or folder in ", dir,
       ", and no path. The run holds ",
       present.empty() ? "no checkpoint" : join(present, ", ", 10));
}

}  // namespace

Lookup look_up(Disk disk, const Path& dir, const Catalog& catalog, const std::string& which,
               const Retention& rules) {
  const auto keyword = keyword_of(which);
  if (keyword == Keyword::latest || keyword == Keyword::automatic) return latest_of(dir, catalog);
  if (keyword == Keyword::best) {
    const auto best = ranked(catalog.history, rules);
    if (!best.empty()) return exactly(*best.front());
    if (rules.best_metric.empty())
      fail(ErrorCode::not_found, dir, " has no best_metric to rank by");
    fail(ErrorCode::not_found, "no healthy checkpoint in ", dir, " has the metric ",
         quote(rules.best_metric));
  }
  const auto step = parse_digits(which);
  if (const auto* entry = step ? find_step(catalog.history, *step) : nullptr)
    return exactly(*entry);
  if (const auto* entry = find_named(catalog.history, which)) return exactly(*entry);
  if (which.empty()) fail_to_find(dir, catalog.history, which);
  if (disk.exists(which)) return look_up_path(disk, std::filesystem::absolute(which));
  if (disk.exists(dir / which)) return look_up_path(disk, dir / which);
  fail_to_find(dir, catalog.history, which);
}

Lookup look_up_path(Disk disk, const Path& path) {
  const auto kind = disk.kind(path, Links::follow);
  if (kind == FileKind::absent) fail(ErrorCode::not_found, path, " does not exist");
  if (kind == FileKind::folder) {
    if (const auto entry = read_entry(disk, path)) return exactly(*entry);
    return latest_of(path, read_catalog(disk, path));
  }
  if (names::is_tensor_file(path.native()) || names::is_index_file(path.native())) {
    fail(ErrorCode::not_found, path, " holds only weights; name the checkpoint's folder, ",
         "or use load_weights");
  }
  const auto folder = parse_pointer(path, disk.read_text(path, limits::typed_bytes));
  if (const auto entry = read_entry(disk, folder)) return exactly(*entry);
  fail(ErrorCode::not_found, "the pointer ", path, " names ", folder, ", which is no checkpoint");
}

Entry without_fallback(const Lookup& lookup) {
  // An entry that cannot be read has no known place, so it may be the newest.
  if (const auto& problem = lookup.candidates.front().problem) throw Error(*problem);
  const auto* latest = newest_healthy(lookup.candidates);
  return latest != nullptr ? *latest : lookup.candidates.back();
}

}  // namespace stepkeep
