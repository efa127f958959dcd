#include "items/assets.hpp"

#include "base/fail.hpp"
#include "format/names.hpp"
#include "store/copy_files.hpp"

namespace stepkeep {
namespace {

bool holds(const Path& outer, const Path& inner) {
  std::error_code unreadable;  // Such a path becomes empty, and is refused when it is read.
  const auto route =
      weakly_canonical(inner, unreadable).lexically_relative(weakly_canonical(outer, unreadable));
  return !route.empty() && *route.begin() != "..";
}

/// The folder that the tree's paths start from, and the tree.
std::pair<Path, Tree> survey(Disk disk, const Path& source) {
  const auto kind = disk.kind(source, Links::follow);
  if (kind == FileKind::folder) return {source, disk.walk(source, Links::follow)};
  if (kind != FileKind::file) fail(ErrorCode::not_found, source, " is no file or folder");
  return {source.parent_path(), {.folders = {}, .files = {source.filename()}}};
}

}  // namespace

FileWriter asset_copier(Disk disk, const std::string& name, const Path& source, const Path& dir) {
  const auto origin = source.empty() ? source : absolute(source);
  if (disk.traits(dir).has_folders && holds(origin, dir)) {
    fail(ErrorCode::invalid_use, "cannot track ", origin, ": the run folder lies inside it, ",
         "so each save would copy the earlier ones. Track a smaller folder, or move dir");
  }
  survey(disk, origin);
  return [disk, name, origin](const Path& checkpoint) {
    const auto [root, tree] = survey(disk, origin);
    const auto copy = checkpoint / names::assets / name;
    auto parent = checkpoint;
    for (const auto& part : (Path(names::assets) / name).parent_path()) {
      parent /= part;
      if (!disk.exists(parent)) disk.make_folder(parent);
    }
    disk.make_folder(copy);
    for (const auto& folder : tree.folders) disk.make_folder(copy / folder);
    // The workers sync the copies later, with every other file that they did not write.
    for (const auto& file : tree.files) copy_file(disk, root / file, copy / file).close();
  };
}

}  // namespace stepkeep
