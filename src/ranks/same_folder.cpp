#include "ranks/same_folder.hpp"

#include "base/fail.hpp"
#include "format/names.hpp"

namespace stepkeep {

void require_visible(Disk disk, const Path& path) {
  if (!disk.is_open_to_writers(path) || disk.appears(path)) return;
  fail(ErrorCode::ranks_disagree, path.parent_path(), " is not the folder that rank 0 sees. ",
       "Every rank's dir must be the same folder, on a shared file system",
       disk.advice_on_lag(path));
}

void require_same_folder(Coordinator& ranks, Disk disk, const Path& dir) {
  if (ranks.is_alone() || !disk.is_open_to_writers(dir)) return;
  const Round round{"a look at the run folder"};
  // A new name, of which no host can have cached that it is absent.
  auto name = names::scratch();
  const OnExit remove_probe([&] {
    if (ranks.is_main()) disk.remove(dir / name);
  });
  const auto probe = dir / ranks.broadcast(round, [&] {
    // mountpoint-s3 shows other hosts no empty folder, and an empty file only some time later.
    auto file = disk.create(dir / name);
    file.write("stepkeep");
    file.close();
    return name;
  });
  ranks.on_all(round, [&] { require_visible(disk, probe); });
}

}  // namespace stepkeep
