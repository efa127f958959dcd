// These count calls. They also print times, which docs/explanation/performance.md quotes from a
// long run.

#include <cstring>
#include <ctime>

#include "reliability/effort.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

class Scale : public InScratchFolder {
 protected:
  WatchedFiles files;
  std::atomic<long> calls = 0;

  Scale() {
    files.before = [this](auto, const auto&) { ++calls; };
  }

  /// Returns the calls to the file system that `work` makes.
  long measure(std::string_view what, long size, const std::function<void()>& work) {
    calls = 0;
    const auto began = steady_seconds();
    const auto ticks = std::clock();
    work();
    std::cout << what << ' ' << size << ": " << calls << " calls, " << steady_seconds() - began
              << " s, " << static_cast<double>(std::clock() - ticks) / CLOCKS_PER_SEC
              << " s of processor time\n";
    return calls;
  }

  /// The calls of a save and of a restore.
  std::pair<long, long> with_tensors(long count) {
    Job job({.dir = dir / std::to_string(count)}, files.environment());
    for (long i = 0; i < count; ++i) {
      job.model.add("layers." + std::to_string(i), {4}, Role::parameter, static_cast<float>(i));
    }
    const auto saving = measure("save tensors", count, [&] {
      job.checkpoints.save(1);
      job.checkpoints.wait();
    });
    for (auto& part : job.model.parts) part.values->back() = -1;
    const auto restoring = measure("restore tensors", count, [&] { job.checkpoints.restore(); });
    EXPECT_EQ(job.model.parts.back().values->back(), count - 1);
    return {saving, restoring};
  }

  /// Grows the run to `count` checkpoints, and returns the calls of a start and of a save.
  std::pair<long, long> with_checkpoints(long count) {
    const Settings settings{.dir = dir, .every_steps = 1, .keep_last = 1'000'000};
    Job(settings).run_to(count - 1);
    Job job(settings, files.environment());
    const auto starting = measure("start among", count, [&] { job.begin(); });
    const auto saving =
        measure("save among", count, [&] { job.train_to(count).checkpoints.wait(); });
    measure("list", count, [&] { EXPECT_EQ(job.checkpoints.list().size(), count); });
    return {starting, saving};
  }
};

TEST_F(Scale, TenTimesTheTensorsCostAtMostTenTimesTheCalls) {
  const auto count = by_effort(200L, 2'000L, 10'000L);
  const auto few = with_tensors(count);
  const auto many = with_tensors(10 * count);
  EXPECT_LE(many.first, 2 * few.first);
  EXPECT_LE(many.second, 10 * few.second);
}

TEST_F(Scale, MoreCheckpointsCostAStartInProportionAndASaveNoCall) {
  const auto count = by_effort(3L, 10L, 1'000L);
  const auto few = with_checkpoints(count);
  const auto many = with_checkpoints(10 * count);
  EXPECT_LE(many.first, 10 * few.first);
  EXPECT_EQ(many.second, few.second);
}

/// Words that hold their own offsets, in no memory. Writing checks them.
class Offsets final : public Stateful, public TensorAccess {
 public:
  static constexpr std::int64_t words = (std::int64_t{9} << 29) / 8;
  mutable std::atomic<std::int64_t> right_words = 0;

  State capture() override {
    const std::shared_ptr<const TensorAccess> self(this, [](const TensorAccess*) {});
    return {.tensors = {{.name = "large", .dtype = DType::u64, .shape = {words}, .access = self}}};
  }
  void read(std::size_t offset, std::span<std::byte> out) const override {
    for (std::uint64_t at = offset; at < offset + out.size(); at += 8) {
      std::memcpy(out.data() + (at - offset), &at, 8);
    }
  }
  void write(std::size_t offset, std::span<const std::byte> in) const override {
    std::vector<std::byte> expected(in.size());
    read(offset, expected);
    if (std::memcmp(expected.data(), in.data(), in.size()) == 0) right_words += std::ssize(in) / 8;
  }
};

TEST_F(Scale, FileOverFourGibibytesComesBack) {
  if (by_effort(true, true, false)) GTEST_SKIP() << "set STEPKEEP_LONG_TESTS=1";
  Offsets offsets;
  Checkpointer checkpoints({.dir = dir, .mode = Mode::sync});
  checkpoints.track("model", offsets);
  EXPECT_GT(fs::file_size(checkpoints.save(1) / "model.safetensors"), std::uint64_t{1} << 32U);
  checkpoints.restore();
  EXPECT_EQ(offsets.right_words, Offsets::words);
}

}  // namespace
}  // namespace stepkeep::test
