#include "cli/target.hpp"

#include <algorithm>

#include "fail.hpp"
#include "format/names.hpp"
#include "settings/validate.hpp"

namespace stepkeep::cli {
namespace {

bool is_in_a_bucket(std::string_view path) { return lowercase(path).starts_with(bucket_scheme); }

}  // namespace

Path resolve(const std::string& path) {
  if (path.empty()) fail(ErrorCode::invalid_use, "the path is empty; use . for the working folder");
  if (is_in_a_bucket(path)) {
    fail(ErrorCode::invalid_use, "only ls and verify read a bucket; download the checkpoint first");
  }
  return validated({.dir = path}).dir;
}

Source::Source(const std::string& typed) {
  if (!is_in_a_bucket(typed)) {
    path_ = resolve(typed);
    return;
  }
  path_ = bucket_address("the path", typed);
  bucket_ = open_bucket(path_);
  files_ = std::make_unique<BucketFiles>(*bucket_, path_);
  files_->refresh();
}

Settings with_flags(Settings base, const Arguments& arguments) {
  for (const auto& [key, value] : arguments.settings) base.set(cat(key, '=', value));
  return validated(std::move(base));
}

Catalog read_run(const Path& dir, Disk disk) {
  const auto kind = disk.kind(dir, Links::follow);
  if (kind == FileKind::absent) fail(ErrorCode::not_found, dir, " does not exist");
  if (kind != FileKind::folder || read_entry(disk, dir)) {
    fail(ErrorCode::invalid_use, dir, " is a ", kind == FileKind::folder ? "checkpoint" : "file",
         "; name the run folder, which holds the checkpoints");
  }
  return read_run_or_exports(disk, dir);
}

Catalog read_used_run(const Path& dir) {
  auto catalog = read_run(dir);
  if (catalog.is_empty()) fail(ErrorCode::not_found, dir, " holds no stepkeep checkpoint");
  return catalog;
}

Lookup find(const std::string& path, const std::string& which) {
  return find(resolve(path), which, Disk());
}

Lookup find(const Path& place, const std::string& which, Disk disk) {
  if (which.empty()) return look_up_path(disk, place);
  const auto catalog = read_run(place, disk);
  return look_up(disk, place, catalog, which, recorded_retention(catalog.history));
}

void require_item(const Entry& entry, const std::string& item) {
  if (entry.manifest.items.contains(item)) return;
  fail(ErrorCode::not_found, entry.path, " has no item ", quote(item), "; it holds ",
       join(describe(entry).items));
}

std::map<std::string, State> read_parts(CheckpointReader& reader, const std::string& item) {
  const auto& record = reader.entry().manifest.items.at(item);
  const auto owners = record.owners();
  const auto* kind = record.sharing == Sharing::per_rank ? "[rank " : "[position ";
  std::map<std::string, State> parts;
  for (const auto owner : owners) {
    parts.emplace(owners.size() == 1 ? item : cat(item, kind, owner, ']'),
                  reader.item(item, owner));
  }
  return parts;
}

std::vector<std::string> other_files(const Manifest& manifest) {
  std::set<std::string> of_items;
  for (const auto& [name, record] : manifest.items) {
    for (const auto& part : record.parts) of_items.insert({part.tensors, part.value});
  }
  std::vector<std::string> others;
  for (const auto& [file, size] : manifest.files) {
    const auto index = names::index_of_shard(file);
    if (!of_items.contains(index.empty() ? file : index)) others.push_back(file);
  }
  return others;
}

}  // namespace stepkeep::cli
