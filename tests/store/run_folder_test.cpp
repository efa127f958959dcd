#include <unistd.h>

#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

class RunFolder : public InScratchFolder {
 protected:
  WatchedFiles files;
  std::atomic<bool> disk_is_full = false;

  RunFolder() {
    files.before = [this](auto call, const auto&) {
      if (call == "write" && disk_is_full) throw_errno(ENOSPC);
    };
  }
};

TEST_F(RunFolder, HasTheDocumentedNames) {
  Job job({.dir = dir});
  job.optimizer.value = {{"lr", 0.1}, {"eps", 1e-8}};
  job.run_to(1000);
  EXPECT_EQ(dump_json(parse_json(read_file(dir / "current.json"), "")),
            R"({"directory":"step-00001000","step":1000})");
  EXPECT_THAT(names_in(dir / "step-00001000"),
              ElementsAre("XXH128SUMS", "manifest.json", "model.safetensors", "optimizer.json",
                          "optimizer.safetensors"));
}

TEST_F(RunFolder, LogsAreKeptAndStaleStagingIsCleared) {
  write_file(dir / "logs/train.log", "text");
  write_file(dir / ".stepkeep-scratch-0123/model.safetensors", "half");
  Job({.dir = dir, .every_steps = 1, .keep_last = 1, .resume = "never", .pointer = ""}).run_to(2);
  EXPECT_THAT(names_in(dir),
              ElementsAre(".stepkeep-journal.json", ".stepkeep-lock", "logs", "step-00000002"));
}

TEST_F(RunFolder, PointerIsRepairedAtStartUpAndNeverTrusted) {
  Job({.dir = dir, .every_steps = 1}).run_to(2);
  const auto right = read_file(dir / "current.json");
  write_file(dir / "current.json", R"({"directory": "step-00000001", "step": 1})");
  EXPECT_EQ(Job({.dir = dir}).begin(), 2);
  EXPECT_EQ(read_file(dir / "current.json"), right);
}

TEST_F(RunFolder, EverythingIsWrittenInsideIt) {
  std::atomic<int> created = 0;
  files.before = [&](auto call, const Path& path) {
    if (call != "create" && call != "make_folder" && call != "rename") return;
    ++created;
    EXPECT_THAT(path.string(), ::testing::StartsWith(dir.string()));
  };
  Job({.dir = dir, .export_as = ExportType::f16}, files.environment()).run_to(1);
  EXPECT_GT(created, 0);
  for (const auto& entry : fs::recursive_directory_iterator(dir)) EXPECT_FALSE(entry.is_symlink());
}

TEST_F(RunFolder, SecondWriterIsRefusedAndReadersAreNot) {
  Job writer({.dir = dir, .every_steps = 1});
  writer.begin();
  writer.train_to(1).checkpoints.wait();
  Job other({.dir = dir});
  EXPECT_ERROR(other.begin(), locked, "process " + std::to_string(getpid()) + " on host",
               "this very process", "close");
  EXPECT_EQ(other.checkpoints.restore().step, 1);
  writer.checkpoints.on_train_end();
  EXPECT_EQ(other.begin(), 1);
}

TEST_F(RunFolder, ReadOnlyFolderIsAnErrorAtStartUpAndCanStillBeRead) {
  Job({.dir = dir}).run_to(1);
  for (const auto& each : {root, dir}) fs::permissions(each, fs::perms{0555});
  fs::permissions(dir / ".stepkeep-lock", fs::perms{0666});
  const bool is_root = geteuid() == 0;
  ASSERT_TRUE(!is_root || seteuid(65534) == 0);
  Job job({.dir = dir});
  EXPECT_ERROR(job.begin(), io, dir.string(), "Permission denied");
  EXPECT_NO_THROW(job.checkpoints.restore());
  ASSERT_TRUE(!is_root || seteuid(0) == 0);
  for (const auto& each : {root, dir}) fs::permissions(each, fs::perms{0755});
  EXPECT_EQ(job.weight(), 1);
}

TEST_F(RunFolder, BackgroundFailureReachesTheNextHookAndTheCloseAndNothingIsPruned) {
  Job job({.dir = dir, .every_steps = 10, .save_final = false, .keep_last = 1},
          files.environment());
  job.begin();
  job.train_to(19).checkpoints.wait();
  disk_is_full = true;
  EXPECT_ERROR(while (true) job.update(), io, "No space left on device", ".safetensors");
  EXPECT_ERROR(job.checkpoints.on_train_end(), io, "No space left on device");
  EXPECT_THAT(job.steps_of(Kind::failed), ::testing::Contains(20));
  EXPECT_THAT(names_in(dir), ElementsAre(".stepkeep-journal.json", ".stepkeep-lock", "current.json",
                                         "step-00000010"));
  job.checkpoints.verify();
}

TEST_F(RunFolder, FinalSaveIsTriedEvenIfTheSaveBeforeItFailed) {
  std::atomic<bool> failed = false;
  std::atomic<bool> hook_returned = false;
  files.before = [&](auto call, const Path& path) {
    if (call != "sync" || path.filename() != "manifest.json" || failed.exchange(true)) return;
    hook_returned.wait(false);
    throw_errno(EIO);
  };
  Job job({.dir = dir, .every_steps = 10}, files.environment());
  job.begin();
  job.train_to(10);
  hook_returned = true;
  hook_returned.notify_all();
  EXPECT_ERROR(job.checkpoints.on_train_end(), io, "cannot sync");
  EXPECT_THAT(job.kept(), ElementsAre(10));
}

TEST_F(RunFolder, TrainEndCanBeRepeatedOnceThereIsSpace) {
  Job job({.dir = dir}, files.environment());
  job.begin();
  disk_is_full = true;
  EXPECT_ERROR(job.train_to(3).checkpoints.on_train_end(), io, "No space");
  disk_is_full = false;
  job.checkpoints.on_train_end();
  EXPECT_THAT(job.kept(), ElementsAre(3));
}

}  // namespace
}  // namespace stepkeep::test
