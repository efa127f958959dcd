#include "ranks/same_folder.hpp"

#include "fail.hpp"
#include "format/names.hpp"

namespace stepkeep {

void require_visible(Disk disk, const Path& path) {
  if (disk.exists(path)) return;
  fail(ErrorCode::ranks_disagree, path.parent_path(), " is not the folder that rank 0 sees. ",
       "Every rank's dir must be the same folder, on a shared file system");
}

void require_same_folder(Team& team, Disk disk, const Path& dir) {
  if (team.is_alone()) return;
  // A new name, of which no host can have cached that it is absent.
  const auto name = team.lead("a look at the run folder", {}, [&] {
    const auto made = names::scratch();
    disk.make_folder(dir / made);
    return Json(made);
  });
  const auto probe = dir / std::string_view(name.as_string());
  const auto remove_probe = [&] {
    if (team.is_main()) best_effort([&] { disk.remove(probe); });
  };
  try {
    team.all("a look at the run folder", [&] { require_visible(disk, probe); });
  } catch (...) {
    remove_probe();
    throw;
  }
  remove_probe();
}

}  // namespace stepkeep
