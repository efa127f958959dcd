// Real files, behind the habits of other file systems. Crashes on them are in power_cut_test.cpp.

#include "reliability/mounts.hpp"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "reliability/audit.hpp"
#include "reliability/scenarios.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

using Mounted = InScratchFolder;

TEST_F(Mounted, NfsRunsEveryScenarioThoughEachRenameReportsFailure) {
  for (const auto& scenario : scenarios_on({Mount::nfs})) {
    Process process(scenario.prepare());
    scenario.act(process);
    auto world = process.world();
    world.disk = world.disk.only_synced();
    EXPECT_NO_THROW(audit_restart(world)) << scenario;
  }
}

TEST_F(Mounted, NfsStillRefusesToRenameOverAFolderThatAppearsDuringTheSave) {
  MountedFiles files(Mount::nfs);
  files.before = [&](auto call, const Path& path) {
    if (call == "create" && path.filename() == "SHA256SUMS") {
      fs::create_directory(dir / "step-00000001");
    }
  };
  EXPECT_ERROR(Job({.dir = dir}, files.environment()).run_to(1), io, "step-00000001: it exists");
  EXPECT_THAT(names_in(dir / "step-00000001"), IsEmpty());
}

TEST_F(Mounted, NfsKeepingAReadersOpenFileDelaysOnlyTheDeletion) {
  WatchedFiles files;
  files.before = [](auto call, const Path& path) {
    if (call == "remove" && path.filename() == "model.safetensors") throw_errno(EBUSY);
  };
  const Settings settings{.dir = dir, .every_steps = 1, .keep_last = 1, .pointer = ""};
  EXPECT_THAT(Job(settings, files.environment()).run_to(2).kept(), ElementsAre(2));
  EXPECT_THAT(Job(settings, files.environment()).run_to(3).kept(), ElementsAre(3));
  Job(settings).begin();
  EXPECT_THAT(names_in(dir), ElementsAre(".stepkeep-lock", "step-00000003"));
}

TEST_F(Mounted, WithoutLocksARunWorksAndIsWarned) {
  for (const int cause : {ENOLCK, ENOSYS, ENOTSUP}) {
    WatchedFiles files;
    files.before = [&](auto call, const auto&) {
      if (call == "lock") throw_errno(cause);
    };
    Job job({.dir = dir / std::to_string(cause)}, files.environment());
    EXPECT_THAT(job.run_to(1).kept(), ElementsAre(1));
    EXPECT_THAT(job.log(), HasSubstr("nothing keeps a second writer out"));
  }
}

TEST_F(Mounted, WithoutSyncsOfFoldersARunWorks) {
  WatchedFiles files;
  files.before = [](auto call, const auto&) {
    if (call == "sync_folder") throw_errno(EINVAL);
  };
  EXPECT_THAT(Job({.dir = dir}, files.environment()).run_to(1).kept(), ElementsAre(1));
}

/// Has the kernel refuse fallocate and the switch to O_DIRECT, which lie below the seam, for this
/// thread and those that it starts. Returns false if the kernel cannot.
bool refuse_direct_io() {
  auto rules = std::to_array<sock_filter>(
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fallocate, 0, 1),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EOPNOTSUPP),
       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fcntl, 0, 3),
       BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[1])),
       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, F_SETFL, 0, 1),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)});
  const sock_fprog filter{.len = rules.size(), .filter = rules.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

TEST_F(Mounted, WithoutFallocateOrDirectIoALargeFileIsWritten) {
  std::jthread([&] {
    if (!refuse_direct_io()) GTEST_SKIP() << "this kernel has no seccomp filters";
    ASSERT_TRUE(fallocate(-1, 0, 0, 1) != 0 && errno == EOPNOTSUPP);
    ASSERT_TRUE(fcntl(-1, F_SETFL, O_DIRECT) != 0 && errno == EINVAL);
    Job job({.dir = dir});
    job.model.add("large", {1'000'000}, Role::parameter, 2);
    EXPECT_NO_THROW(job.run_to(1).checkpoints.verify());
  }).join();
}

TEST_F(Mounted, BucketIsWrittenInPlaceWithTheSumsLast) {
  MountedFiles files(Mount::bucket);
  std::mutex mutex;
  std::vector<std::string> created;
  files.before = [&](auto call, const Path& path) {
    const std::scoped_lock guard(mutex);
    if (call == "create" && path.parent_path() == dir / "step-00000002") {
      created.push_back(path.filename());
    }
  };
  Job({.dir = dir, .every_steps = 1, .keep_last = 1}, files.environment()).run_to(2);
  EXPECT_EQ(created.at(created.size() - 1), "SHA256SUMS");
  EXPECT_THAT(names_in(dir), ElementsAre("current.json", "step-00000002"));
  EXPECT_EQ(Job({.dir = dir}).checkpoints.restore(dir / "current.json").step, 2);
}

TEST_F(Mounted, BucketRefusesWhatNeedsARenameAtStartUp) {
  MountedFiles files(Mount::bucket);
  EXPECT_ERROR(Job({.dir = dir, .commit = CommitMode::rename}, files.environment()).begin(), io,
               "set commit=marker");
  EXPECT_ERROR(Job({.dir = dir, .on_existing = OnExisting::replace}, files.environment()).begin(),
               invalid_setting, "on_existing=replace");
}

}  // namespace
}  // namespace stepkeep::test
