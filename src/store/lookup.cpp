#include "store/lookup.hpp"

#include <algorithm>
#include <ranges>

#include "fail.hpp"
#include "format/file_type.hpp"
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

const Entry* find_step_or_name(const History& history, const std::string& which) {
  const auto step = parse_digits(which);
  const auto* entry = step ? find_step(history, *step) : nullptr;
  return entry != nullptr ? entry : find_named(history, which);
}

FileType type_of(Disk disk, const Path& path) {
  const auto file = disk.open(path);
  return type_of_file(
      file.read_text(0, std::min<std::uint64_t>(file_signature_bytes, file.size())));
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

bool means_a_path(Disk disk, const Path& dir, const std::string& which) {
  const auto keyword = keyword_of(which);
  if ((keyword != Keyword::none && keyword != Keyword::never) || !disk.exists(which)) return false;
  // Only a plain name can be a step or a tag, and so a path needs no readable run folder.
  return which.find('/') != std::string::npos ||
         find_step_or_name(read_catalog(disk, dir).history, which) == nullptr;
}

bool is_weights_file(Disk disk, const Path& path) {
  return disk.kind(path, Links::follow) == FileKind::file &&
         (names::is_index_file(path.native()) || type_of(disk, path) == FileType::safetensors ||
          (names::is_tensor_file(path.native()) && type_of(disk, path) != FileType::pickle));
}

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
  if (const auto* entry = find_step_or_name(catalog.history, which)) return exactly(*entry);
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
    return latest_of(path, read_run_or_exports(disk, path));
  }
  if (is_weights_file(disk, path)) {
    fail(ErrorCode::not_found, path, " holds only weights; name the checkpoint's folder, ",
         "or use load_weights");
  }
  const auto type = type_of(disk, path);
  if (type == FileType::pickle) {
    fail(ErrorCode::malformed, path, " is a torch.save archive or another pickle, and loading one ",
         "can run code. Write its weights with safetensors.torch.save_file, and give that file ",
         "to load_weights");
  }
  if (type == FileType::other) {
    fail(ErrorCode::malformed, path, " is a binary file, and neither safetensors nor a pointer");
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
