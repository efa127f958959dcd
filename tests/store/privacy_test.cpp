// Folders in shared places, such as /dev/shm and /tmp, that other users must not enter.

#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

using Privacy = InScratchFolder;

fs::perms mode_of(const fs::path& path) { return fs::status(path).permissions(); }

TEST_F(Privacy, LocalSavesAreTheOwnersAloneEvenInAFolderThatWasOpen) {
  for (int start = 0; start < 2; ++start) {
    Job job({.dir = dir, .local_dir = root / "shm", .local_every_steps = 1});
    job.train_to(job.begin() + 1).checkpoints.wait();
    const auto folder = root / "shm" / names_in(root / "shm").at(0);
    EXPECT_THAT(names_in(folder), Not(IsEmpty()));
    EXPECT_EQ(mode_of(folder), fs::perms::owner_all);
    fs::permissions(folder, fs::perms::all);
  }
}

TEST_F(Privacy, SoAreTheFilesThatWritersLeaveInTheTemporaryFolder) {
  Job job({.dir = dir, .local_dir = root / "shm", .local_every_steps = 1});
  std::vector<fs::perms> modes;
  job.checkpoints.track_writer("notes",
                               [&](const fs::path& folder) { modes.push_back(mode_of(folder)); });
  job.begin();
  job.train_to(1).checkpoints.wait();
  EXPECT_THAT(modes, ElementsAre(fs::perms::owner_all));
}

}  // namespace
}  // namespace stepkeep::test
