// Real files, behind the habits of other file systems. Most crashes are in power_cut_test.cpp.

#include "reliability/mounts.hpp"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "base/text.hpp"
#include "reliability/audit.hpp"
#include "reliability/crashes.hpp"
#include "reliability/effort.hpp"
#include "reliability/scenarios.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

using Mounted = WithRanks;

constexpr int kernel_not_supported = 524;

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
    if (call == "create" && path.filename() == "XXH128SUMS") {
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
  EXPECT_THAT(names_in(dir),
              ElementsAre(".stepkeep-journal.json", ".stepkeep-lock", "step-00000003"));
}

TEST_F(Mounted, WithoutLocksTheLastJobWins) {
  for (const int cause : {ENOLCK, ENOSYS, ENOTSUP, kernel_not_supported}) {
    WatchedFiles files;
    files.before = [&](auto call, const auto&) {
      if (call == "lock") throw_errno(cause);
    };
    const Settings settings{.dir = dir / std::to_string(cause), .every_steps = 1, .keep_last = 1};
    Job first(settings, files.environment());
    first.begin();
    first.train_to(1).checkpoints.wait();
    EXPECT_THAT(Job(settings, files.environment()).run_to(2).log(), Not(HasSubstr("warning")));
    const auto before = contents_of(settings.dir);
    EXPECT_ERROR(first.train_to(5).checkpoints.on_train_end(), locked, "taken over");
    EXPECT_EQ(contents_of(settings.dir), before);
  }
}

TEST_F(Mounted, WithLocksForOneHostAJobThereIsRefusedAndOneElsewhereWins) {
  MountedFiles files(Mount::local);
  files.known_habits.locks_one_host_only = true;
  const Settings settings{.dir = dir, .every_steps = 1};
  Job job(settings, files.environment());
  job.begin();
  EXPECT_ERROR(Job(settings, files.environment()).begin(), locked, "is being written by");
  EXPECT_THAT(job.train_to(1).committed(), ElementsAre(1));
  fs::remove(dir / ".stepkeep-lock");  // Another host does not see the lock.
  EXPECT_THAT(Job(settings, files.environment()).run_to(2).kept(), ElementsAre(1, 2));
  EXPECT_ERROR(job.train_to(3).checkpoints.wait(), locked, "taken over");
}

TEST_F(Mounted, WithoutLocksTwoJobsNeverMixWhereverTheSecondStarts) {
  for (const auto mode : {CommitMode::rename, CommitMode::marker}) {
    bool has_met = true;
    for (int number = 0; has_met && !HasFailure(); number += by_effort(5, 1, 1)) {
      SCOPED_TRACE(number);
      fs::remove_all(dir);
      const Settings settings{.dir = dir,
                              .every_steps = 1,
                              .keep_last = 1,
                              .mode = Mode::sync,
                              .threads = 1,
                              .commit = mode};
      std::array<WatchedFiles, 2> hosts;
      std::optional<Job> second;
      std::atomic<int> countdown = -1;  // Several threads write files.
      hosts[1].before = [](auto call, const auto&) {
        if (call == "lock") throw_errno(ENOLCK);
      };
      hosts[0].before = [&](auto call, const Path& path) {
        hosts[1].before(call, path);
        if (countdown-- != 0) return;
        second.emplace(settings, hosts[1].environment()).begin();
      };
      Job first(settings, hosts[0].environment());
      first.begin();
      first.train_to(1);
      countdown = number;
      const bool has_lost = fails([&] { first.train_to(2); }, ErrorCode::locked, {});
      countdown = -1;
      has_met = second.has_value();
      if (!second) break;
      EXPECT_GE(second->step, has_lost ? 1 : first.committed().back()) << first.log();
      second->weight() = 100;
      second->train_to(3).checkpoints.on_train_end();
      Job next(settings, hosts[1].environment());
      EXPECT_EQ(next.begin(), 3);
      EXPECT_GT(next.weight(), 100);
    }
  }
}

TEST_F(Mounted, ADeadHostsLockOnNfsGoesWithTheFileThatTheErrorNames) {
  MountedFiles files(Mount::nfs);
  files.known_habits.keeps_locks_of_dead_hosts = true;
  Job({.dir = dir}, files.environment()).run_to(1);
  const auto path = dir / ".stepkeep-lock";
  auto never_freed = Disk().lock(path);
  never_freed.write("process 7 on host gone");
  EXPECT_ERROR(Job({.dir = dir}, files.environment()).begin(), locked, "process 7 on host gone",
               "delete " + path.native());
  fs::remove(path);
  EXPECT_THAT(Job({.dir = dir}, files.environment()).run_to(2).kept(), ElementsAre(1, 2));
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
  EXPECT_EQ(created.at(created.size() - 1), "XXH128SUMS");
  EXPECT_THAT(names_in(dir), ElementsAre(".stepkeep-job", ".stepkeep-journal.json", "current.json",
                                         "step-00000002"));
  EXPECT_EQ(Job({.dir = dir}).checkpoints.restore(dir / "current.json").step, 2);
}

TEST_F(Mounted, BucketRefusesWhatNeedsARenameAtStartUp) {
  MountedFiles files(Mount::bucket);
  EXPECT_ERROR(Job({.dir = dir, .commit = CommitMode::rename}, files.environment()).begin(), io,
               "set commit=marker");
  EXPECT_ERROR(Job({.dir = dir, .on_existing = OnExisting::replace}, files.environment()).begin(),
               invalid_setting, "on_existing=replace");
}

TEST_F(Mounted, WhereEvenTheProbeHasTooManyFilesARunIsWrittenInPlace) {
  MountedFiles files(Mount::limited);
  files.rename_limit = 0;
  Settings settings{.dir = dir, .every_steps = 1, .keep_last = 1};
  EXPECT_THAT(Job(settings, files.environment()).run_to(2).kept(), ElementsAre(2));
  settings.commit = CommitMode::rename;
  EXPECT_ERROR(Job(settings, files.environment()).begin(), io, "commit=marker");
  settings.commit = CommitMode::marker;
  EXPECT_THAT(Job(settings, files.environment()).run_to(3).kept(), ElementsAre(3));
}

TEST_F(Mounted, AReplacementOfTooManyFilesIsRefusedAndLosesNothing) {
  MountedFiles files(Mount::limited);
  {
    Job job({.dir = dir, .on_existing = OnExisting::replace, .mode = Mode::sync},
            files.environment());
    job.checkpoints.save(1);
    EXPECT_ERROR(job.checkpoints.save(1), io, "commit=marker", "leave out on_existing=replace");
  }
  Job job({.dir = dir, .commit = CommitMode::marker}, files.environment());
  EXPECT_THAT(job.run_to(2).kept(), ElementsAre(1, 2));
}

TEST_F(Mounted, GcsfuseReplacesOnlyIfTheUserVouchesForItsRenames) {
  MountedFiles files(Mount::gcsfuse);
  Settings settings{.dir = dir, .on_existing = OnExisting::replace};
  EXPECT_ERROR(Job(settings, files.environment()).begin(), invalid_setting, "on_existing=replace");
  settings.commit = CommitMode::rename;
  EXPECT_THAT(Job(settings, files.environment()).run_to(1).kept(), ElementsAre(1));
}

/// All but the replacement, which is refused. The quick form has one for each kind of rename.
std::vector<Scenario> scenarios_without_whole_renames() {
  const std::set<std::string> quick{"PruneOnGcsfuse", "TrackedFilesOnLimited", "PruneOnLimited",
                                    "SetAsideDamagedManifestOnLimited"};
  auto scenarios = scenarios_on({Mount::gcsfuse, Mount::limited});
  std::erase_if(scenarios, [&](const Scenario& scenario) {
    return scenario.settings.on_existing == OnExisting::replace ||
           !(by_effort(false, false, true) || quick.contains(::testing::PrintToString(scenario)));
  });
  return scenarios;
}

using WithoutWholeRenames = ::testing::TestWithParam<Scenario>;

TEST_P(WithoutWholeRenames, EveryCrashKeepsEveryPromise) {
  Crashes crashes(by_effort<Crashes::Depth>({7, 0, 0}, {1, 0, 0}, {1, 13, 200}));
  EXPECT_GT(crashes.run(GetParam()).points, 0);
}

INSTANTIATE_TEST_SUITE_P(, WithoutWholeRenames,
                         ::testing::ValuesIn(scenarios_without_whole_renames()),
                         ::testing::PrintToStringParamName());

/// One host's mountpoint-s3. Of what others have made in `dir`, it shows nothing that is empty, and
/// the rest only after it has denied it so many times.
class LateFiles final : public MountedFiles {
 public:
  LateFiles(Path dir, int denials, double lag_seconds)
      : MountedFiles(Mount::bucket), dir_(std::move(dir)), denials_(denials) {
    known_habits.lag_seconds = lag_seconds;
    before = [this](std::string_view call, const Path& path) {
      const std::scoped_lock guard(mutex_);
      if (call == "create" || call == "make_folder") shown_.insert(path);
    };
  }

  FileKind kind(const Path& path, Links links) override {
    const auto found = MountedFiles::kind(path, links);
    const std::scoped_lock guard(mutex_);
    if (!path.native().starts_with(cat(dir_, '/')) || shown_.contains(path)) return found;
    if (!has_bytes(path) || denied_[path]++ < denials_) return FileKind::absent;
    shown_.insert(path);
    return found;
  }

  std::vector<std::string> list(const Path& folder) override {
    auto names = MountedFiles::list(folder);
    std::erase_if(names, [&](const auto& name) {
      return kind(folder / name, Links::keep) == FileKind::absent;
    });
    return names;
  }

 private:
  static bool has_bytes(const Path& path) {
    std::error_code is_no_file;
    const auto size = fs::file_size(path, is_no_file);
    if (!is_no_file) return size > 0;
    return std::ranges::any_of(Disk().list(path),
                               [&](const auto& name) { return has_bytes(path / name); });
  }

  Path dir_;
  int denials_;
  std::mutex mutex_;
  std::set<Path> shown_;
  std::map<Path, int> denied_;
};

TEST_F(Mounted, RanksWaitForFilesThatShowLate) {
  launch(2, [&](const Rank& rank) {
    LateFiles files(dir, 3, 30);
    RankJob job(rank, {.dir = dir, .every_steps = 1, .keep_last = 1}, files.environment());
    EXPECT_THAT(job.run_to(2).committed(), ElementsAre(1, 2));
  });
  EXPECT_THAT(saved_steps(), ElementsAre(2));
  EXPECT_NO_THROW(Checkpointer({.dir = dir}).verify());
}

TEST_F(Mounted, FilesThatShowTooLateAreAnErrorThatNamesTheMountsOption) {
  launch(2, [&](const Rank& rank) {
    LateFiles cached(dir, std::numeric_limits<int>::max(), 0.05);
    EXPECT_ERROR(RankJob(rank, {.dir = dir}, cached.environment()).begin(), ranks_disagree,
                 "--metadata-ttl minimal");
    LateFiles uncached(dir, 0, 0.05);
    RankJob(rank, {.dir = dir}, uncached.environment()).run_to(1);
  });
  EXPECT_THAT(saved_steps(), ElementsAre(1));
}

TEST(MountTable, TellsTheHabitsOfEachDevice) {
  constexpr std::string_view table =
      "21 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
      "30 21 0:4 / /my\\040data rw shared:2 master:1 - fuse.gcsfuse data rw,user_id=0\n"
      "31 21 0:41 / /s3 rw - fuse mountpoint-s3 rw,user_id=0\n"
      "32 21 0:42 / /home rw - nfs filer:/home rw,vers=3,local_lock=none,addr=192.0.2.1\n"
      "33 21 0:43 / /work rw - nfs filer:/work rw,vers=3,nolock,local_lock=all\n"
      "34 21 0:44 / /soft rw - nfs4 filer:/soft rw,local_lock=flock,addr=192.0.2.1\n"
      "35 21 0:45 / /fast rw - lustre mgs@tcp:/fast rw,localflock\n"
      "36 21 0:46 / /safe rw - lustre mgs@tcp:/safe rw,flock\n"
      "37 21 0:47 / /jfs rw - fuse.juicefs JuiceFS:jfs rw\n";
  const auto habits = [&](std::string_view device) {
    const auto found = habits_in(table, device);
    return cat(found.renames_in_steps ? "steps " : "", found.locks_one_host_only ? "host " : "",
               found.keeps_locks_of_dead_hosts ? "dead " : "", found.lag_seconds > 0 ? "late" : "");
  };
  for (const auto* device : {"8:1", "0:46", "0:47", "0:99"})
    EXPECT_EQ(habits(device), "") << device;
  EXPECT_EQ(habits("0:4"), "steps host late");
  EXPECT_EQ(habits("0:41"), "steps host late");
  EXPECT_EQ(habits("0:42"), "dead late");
  EXPECT_EQ(habits("0:43"), "host late");
  EXPECT_EQ(habits("0:44"), "host late");
  EXPECT_EQ(habits("0:45"), "host ");
}

}  // namespace
}  // namespace stepkeep::test
