#include <sys/resource.h>

#include <latch>

#include "reliability/effort.hpp"
#include "reliability/trainer.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

using Processes = InScratchFolder;

void wait_for_line(const Trainer& trainer, std::string_view wanted) {
  for (auto line = trainer.read_line(); line != wanted; line = trainer.read_line()) {
    if (line.empty()) throw std::runtime_error("the trainer has ended");
  }
}

TEST_F(Processes, SecondWriterIsToldTheHolderWhoseWorkerDoesNotInheritTheLock) {
  Trainer holder({"hold", "1", "dir=" + dir.string()});
  wait_for_line(holder, "holding");
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  Job job({.dir = dir});
  EXPECT_ERROR(job.checkpoints.save(2), locked,
               "process " + std::to_string(holder.id()) + " on host " + host.data());
  ASSERT_TRUE(holder.kill());
  EXPECT_NO_THROW(job.checkpoints.save(2));
}

/// A job whose first save stands still in the middle until `go_on` is counted down.
class SaveInFlight : public InScratchFolder {
 protected:
  std::latch stalled{1};
  std::latch go_on{1};
  WatchedFiles files;
  std::optional<Job> job;

  SaveInFlight() {
    files.before = [this](auto call, const Path& path) {
      if (call != "sync" || path.filename() != "model.safetensors") return;
      stalled.count_down();
      go_on.wait();
    };
    job.emplace(Settings{.dir = dir, .every_steps = 1}, files.environment());
    job->begin();
    job->update();
    stalled.wait();
  }
};

TEST_F(SaveInFlight, ForkedWorkerNeitherHangsNorCleansUp) {
  const auto worker = fork();
  if (worker == 0) {
    alarm(60);
    const bool refused = fails([&] { job->checkpoints.wait(); }, ErrorCode::invalid_use, {"fork"});
    job->checkpoints.on_failure();
    job.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(worker, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_ERROR(Job({.dir = dir}).begin(), locked);
  go_on.count_down();
  EXPECT_THAT(job->kept(), ElementsAre(1));
  job->checkpoints.verify();
}

TEST_F(SaveInFlight, LeavingScopeFinishesIt) {
  const Checkpointer reader({.dir = dir});
  EXPECT_THAT(reader.list(), IsEmpty());
  const std::jthread disk([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    go_on.count_down();
  });
  job.reset();
  EXPECT_THAT(steps_in(reader), ElementsAre(1));
  reader.verify();
}

TEST_F(Processes, FailureThatNoListenerHeardIsPrintedOnLeavingScope) {
  std::latch hook_returned(1);
  WatchedFiles files;
  files.before = [&](auto call, const Path& path) {
    if (call != "sync" || path.filename() != "manifest.json") return;
    hook_returned.wait();
    throw_errno(EIO);
  };
  ::testing::internal::CaptureStderr();
  {
    int value = 0;
    Checkpointer checkpoints({.dir = dir, .quiet = true}, files.environment());
    checkpoints.track("value", value);
    checkpoints.save(1);
    hook_returned.count_down();
    checkpoints.on_failure();
  }
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("Input/output error"));
}

/// The descriptors and the threads of this process. A joined thread may take a moment to vanish.
bool settles_at(std::size_t descriptors, std::size_t threads) {
  for (int tries = 0; tries < 2000 && names_in("/proc/self/task").size() > threads; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return names_in("/proc/self/fd").size() == descriptors &&
         names_in("/proc/self/task").size() <= threads;
}

TEST_F(Processes, NoFailingCallLeaksADescriptorOrAThread) {
  Job({.dir = root / "warm-up"}).run_to(1);
  const auto descriptors = names_in("/proc/self/fd").size();
  const auto threads = names_in("/proc/self/task").size();
  for (int number = 0;; number += by_effort(5, 1, 1)) {
    std::atomic<int> countdown = number;
    WatchedFiles files;
    files.before = [&](auto, const auto&) {
      if (countdown-- == 0) throw_errno(EIO);
    };
    Job job({.dir = dir / std::to_string(number)}, files.environment());
    best_effort([&] { job.run_to(1); });
    ASSERT_TRUE(settles_at(descriptors, threads)) << "call " << number;
    if (countdown >= 0) break;
  }
}

TEST_F(Processes, WriteThatTheKernelCutsShortAndThenRefusesIsAnError) {
  Job job({.dir = dir, .every_steps = 1, .mode = Mode::sync});
  job.model.add("large", {400'000});
  job.begin();
  job.update();
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit tight{.rlim_cur = 1'200'000, .rlim_max = limit.rlim_max};
  const auto handler = signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  const auto outcome = fails([&] { job.update(); }, ErrorCode::io, {"model.safetensors"});
  setrlimit(RLIMIT_FSIZE, &limit);
  signal(SIGXFSZ, handler);
  EXPECT_TRUE(outcome);
  EXPECT_THAT(job.train_to(3).kept(), ElementsAre(1, 3));
}

}  // namespace
}  // namespace stepkeep::test
