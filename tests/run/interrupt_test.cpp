#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

class Interrupting : public InScratchFolder {
 protected:
  /// Makes every `call` wait until the interrupt has fired.
  void block(std::string_view call, std::string suffix) {
    files.before = [this, call, suffix = std::move(suffix)](auto made, const Path& path) {
      if (made == call && path.native().ends_with(suffix)) blocked.wait(true);
    };
    job.checkpoints.set_interrupt([this] {
      if (blocked) throw Error(ErrorCode::callback_failed, "Ctrl-C");
    });
  }
  void unblock() {
    blocked = false;
    blocked.notify_all();
  }

  std::atomic<bool> blocked = true;
  WatchedFiles files;
  Job job{{.dir = dir}, files.environment()};
};

TEST_F(Interrupting, AWaitGivesUpAndTheSaveGoesOn) {
  block("sync", "model.safetensors");
  job.checkpoints.save(1);
  EXPECT_ERROR(job.checkpoints.wait(), callback_failed, "Ctrl-C");
  unblock();
  EXPECT_THAT(job.committed(), ElementsAre(1));
}

TEST_F(Interrupting, TrainEndGivesUpAndCanBeCalledAgain) {
  block("sync", "model.safetensors");
  job.begin();
  EXPECT_ERROR(job.train_to(3).checkpoints.on_train_end(), callback_failed, "Ctrl-C");
  unblock();
  job.checkpoints.on_train_end();
  EXPECT_THAT(job.committed(), ElementsAre(3));
}

TEST_F(Interrupting, ARestoreThatIsStillVerifyingChangesNothing) {
  Job({.dir = dir}).run_to(3);
  files.before = [](auto call, const Path&) {
    if (call == "read") std::this_thread::sleep_for(std::chrono::milliseconds(60));
  };
  job.checkpoints.set_interrupt([] { throw Error(ErrorCode::callback_failed, "Ctrl-C"); });
  EXPECT_ERROR(job.checkpoints.restore(), callback_failed, "Ctrl-C");
  EXPECT_EQ(job.weight(), 0);
}

}  // namespace
}  // namespace stepkeep::test
