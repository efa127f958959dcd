// A writer gets its turn before each call of a reader, for every call in turn.

#include <latch>

#include "reliability/world.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

class RacingReader : public ::testing::TestWithParam<Mount> {
 protected:
  /// Lets `interrupt` act on the disk in the middle of a restore, which must load one whole
  /// checkpoint or say that it lost the race. Returns false once `number` is past the last call.
  static bool race(Process& writer, int number, const std::function<void()>& interrupt) {
    std::atomic<int> countdown = number;
    WatchedFiles files(writer.disk);
    files.before = [&](auto, const auto&) {
      if (countdown-- == 0) interrupt();
    };
    Job reader({.dir = run_folder, .threads = 1}, files.environment());
    try {
      const auto step = static_cast<float>(reader.checkpoints.restore().step);
      EXPECT_THAT(reader.model["weight"], ::testing::Each(step));
      EXPECT_THAT(reader.optimizer["weight.moment"], ::testing::Each(-step));
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr("while it was being read")) << "call " << number;
      EXPECT_EQ(reader.weight(), 0);
    }
    EXPECT_THAT(reader.steps_of(Kind::fell_back), IsEmpty()) << "call " << number;
    return countdown < 0;
  }
};

TEST_P(RacingReader, GetsAWholeCheckpointOrAClearErrorWhenItIsPruned) {
  for (int number = 0;; ++number) {
    Process writer({.mount = GetParam(), .settings = {.keep_last = 1}});
    writer.begin();
    writer.step();
    if (!race(writer, number, [&] { writer.step(); })) break;
  }
}

TEST_P(RacingReader, NeverTakesASaveThatFinishesMeanwhileForDamage) {
  for (int number = 0;; ++number) {
    Process writer({.mount = GetParam()});
    writer.begin();
    writer.step();
    std::latch almost_done(1);
    std::latch go_on(1);
    writer.files.before = [&](auto call, const Path& path) {
      if (call != "create" || path.filename() != "XXH128SUMS") return;
      almost_done.count_down();
      go_on.wait();
    };
    std::thread saving([&] { writer.step(); });
    almost_done.wait();
    const auto finish = [&] {
      go_on.count_down();
      saving.join();
    };
    if (race(writer, number, finish)) continue;
    finish();
    break;
  }
}

INSTANTIATE_TEST_SUITE_P(, RacingReader, ::testing::Values(Mount::local, Mount::bucket),
                         [](const auto& mount) { return name_of(mount.param); });

}  // namespace
}  // namespace stepkeep::test
