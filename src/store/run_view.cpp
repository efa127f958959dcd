#include "store/run_view.hpp"

#include <algorithm>
#include <ranges>

#include "format/file_type.hpp"
#include "format/keywords.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "format/pointer.hpp"
#include "settings/validate.hpp"

namespace stepkeep {
namespace {

FileType type_of(Disk disk, const Path& path) {
  const auto file = disk.open(path);
  return type_of_file(
      file.read_text(0, std::min<std::uint64_t>(file_signature_bytes, file.size())));
}

Entry follow_pointer(Disk disk, const Path& path) {
  if (is_weights_file(disk, path)) {
    fail(ErrorCode::not_found, path, " holds only weights; name the checkpoint's folder, ",
         "or use load_weights");
  }
  const auto type = type_of(disk, path);
  if (type == FileType::pickle) {
    fail(ErrorCode::malformed, path, " is a torch.save archive, another zip file or a pickle. ",
         "Loading a pickle can run code. Write its weights with safetensors.torch.save_file, and ",
         "give that file to load_weights");
  }
  if (type == FileType::other) {
    fail(ErrorCode::malformed, path, " is a binary file, and neither safetensors nor a pointer");
  }
  const auto folder = parse_pointer(path, disk.read_text(path, limits::typed_bytes));
  if (auto entry = read_entry(disk, folder)) return std::move(*entry);
  fail(ErrorCode::not_found, "the pointer ", path, " names ", folder, ", which is no checkpoint");
}

/// Empty for a run folder, and for nothing at all.
std::optional<Entry> checkpoint_at(Disk disk, const Path& path) {
  const auto kind = disk.kind(path, Links::follow);
  if (kind == FileKind::absent) return std::nullopt;
  return kind == FileKind::folder ? read_entry(disk, path) : follow_pointer(disk, path);
}

}  // namespace

bool is_weights_file(Disk disk, const Path& path) {
  if (disk.kind(path, Links::follow) != FileKind::file) return false;
  const auto type = type_of(disk, path);
  return names::is_index_file(path.native()) || type == FileType::safetensors ||
         (names::is_tensor_file(path.native()) && type != FileType::pickle);
}

Lookup Lookup::exact() const {
  for (const auto& entry : candidates) {
    // Of damaged checkpoints that stay for good, only the names say whether they count.
    const auto& last = candidates.back();
    const bool blocks =
        !entry.stays_in_place || last.problem || (last.stays_in_place && entry.name > last.name);
    if (entry.problem && blocks && find_named(candidates, entry.name)->problem)
      throw Error(*entry.problem);
  }
  const auto* latest = newest_healthy(candidates);
  const auto& id = (latest != nullptr ? *latest : candidates.back()).manifest.id;
  Lookup one;
  std::ranges::copy_if(candidates, std::back_inserter(one.candidates),
                       [&](const Entry& each) { return each.manifest.id == id; });
  return one;
}

RunView::RunView(Environment environment, Path dir, Catalog catalog, Retention rules,
                 History copies)
    : environment_(std::move(environment)),
      dir_(std::move(dir)),
      catalog_(std::move(catalog)),
      rules_(std::move(rules)),
      copies_(std::move(copies)) {
  if (catalog_.is_empty() && !catalog_.exports.empty() &&
      !environment_.disk.exists(dir_ / names::lock)) {
    catalog_.history = std::exchange(catalog_.exports, {});
  }
  if (rules_.best_metric.empty() && !catalog_.history.empty())
    rules_ = catalog_.history.back().manifest.retention;
}

RunView RunView::read(Tier& tier) {
  auto entry = checkpoint_at(tier.files(), tier.address());
  return {{.disk = tier.files()},
          tier.address(),
          entry ? Catalog{.history = {std::move(*entry)}} : tier.catalog()};
}

Lookup RunView::find_in(Tier& tier) {
  tier.refresh();
  const auto disk = tier.files();
  const auto& path = tier.address();
  if (disk.kind(path, Links::follow) == FileKind::absent)
    fail(ErrorCode::not_found, path, " does not exist");
  if (auto entry = checkpoint_at(disk, path)) return {.candidates = {std::move(*entry)}};
  auto catalog = tier.catalog();
  if (catalog.is_empty() && std::ranges::any_of(disk.list(path), names::is_tensor_file)) {
    fail(ErrorCode::not_found, path, " has weights, but no checkpoint. To start from them, call ",
         "load_weights before on_train_begin. For another tool's run, see `stepkeep migrate`");
  }
  return RunView({.disk = disk}, path, std::move(catalog)).find("latest");
}

Lookup RunView::with_copies(const History& entries, bool means_latest) const {
  std::map<std::string, const Entry*> copies;
  for (const auto& copy : copies_) {
    // A fallback would only pass over such a copy too.
    const bool is_unfit = !copy.is_whole();
    if (!copy.problem && !(means_latest && is_unfit)) copies.emplace(copy.manifest.id, &copy);
  }
  Lookup lookup{.candidates = {}, .means_latest = means_latest};
  for (const auto& entry : entries) {
    const auto copy = copies.find(entry.manifest.id);
    if (copy != copies.end() && entry.tier == 0) lookup.candidates.push_back(*copy->second);
    lookup.candidates.push_back(entry);
  }
  return lookup;
}

/// Of several checkpoints of one step: the newest that has all items, or else the newest.
const Entry* RunView::find_step_or_name(const std::string& which) const {
  const auto step = parse_digits(which);
  const Entry* found = nullptr;
  for (const auto& entry : catalog_.history) {
    if (entry.step() != step) continue;
    if (found == nullptr || found->manifest.partial || !entry.manifest.partial) found = &entry;
  }
  return found != nullptr ? found : find_named(catalog_.history, which);
}

bool RunView::knows(const std::string& which) const {
  const auto keyword = keyword_of(which);
  return (keyword != Keyword::none && keyword != Keyword::never) ||
         find_step_or_name(which) != nullptr;
}

const Entry* RunView::best() const {
  const auto ranking = ranked(catalog_.history, rules_);
  return ranking.empty() ? nullptr : ranking.front();
}

Lookup RunView::find(const std::string& which) const {
  const auto keyword = keyword_of(which);
  if (keyword == Keyword::latest || keyword == Keyword::automatic) {
    if (catalog_.is_empty()) fail(ErrorCode::not_found, dir_, " holds no stepkeep checkpoint");
    if (!catalog_.history.empty()) return with_copies(catalog_.history, true);
    fail(ErrorCode::none_usable, "every checkpoint of ", dir_, " is set aside. Resume one by its ",
         "path, or clear them with `stepkeep prune --set-aside` to start afresh");
  }
  if (keyword == Keyword::best) {
    if (const auto* entry = best()) return with_copies({*entry}, false);
    if (rules_.best_metric.empty())
      fail(ErrorCode::not_found, dir_, " has no best_metric to rank by. Set best_metric, ",
           "or name a step or 'latest'");
    fail(ErrorCode::not_found, "no healthy checkpoint in ", dir_, " has the metric ",
         quote(rules_.best_metric), ". Check that best_metric is a name that the run reports");
  }
  if (const auto* entry = find_step_or_name(which)) return with_copies({*entry}, false);
  if (is_typed_address(which)) return find_at(environment_, which);
  for (const auto& path : {Path(which), dir_ / which}) {
    if (!which.empty() && environment_.disk.exists(path)) return find_at(environment_, path);
  }
  std::vector<std::string> present;
  for (const auto& entry : std::views::reverse(catalog_.history)) {
    present.push_back(cat(entry.name, entry.problem ? " (damaged)" : ""));
  }
  fail(ErrorCode::not_found, quote(which), " is no step, tag or folder in ", dir_,
       ", and no path. The run holds ",
       present.empty() ? "no checkpoint" : join(present, ", ", 10));
}

std::vector<CheckpointInfo> RunView::describe() const {
  std::vector<CheckpointInfo> infos;
  const auto* latest = newest_healthy(catalog_.history);
  const auto* first_in_rank = best();
  for (const auto* group : {&catalog_.history, &catalog_.abandoned, &catalog_.set_aside}) {
    for (const auto& entry : *group) {
      auto& info = infos.emplace_back(stepkeep::describe(entry));
      info.latest = &entry == latest;
      info.best = &entry == first_in_rank;
      info.set_aside = group != &catalog_.history;
    }
  }
  return infos;
}

CheckpointInfo RunView::describe(const Entry& entry) const {
  const auto listed = describe();
  const auto found = std::ranges::find(listed, entry.path, &CheckpointInfo::path);
  return found != listed.end() ? *found : stepkeep::describe(entry);
}

}  // namespace stepkeep
