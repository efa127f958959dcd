#include "tensor/health.hpp"

#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

using Health = InScratchFolder;

TEST_F(Health, UnhealthyCheckpointsNeitherPushOutTheHealthyOneNorPileUp) {
  const Settings settings{.dir = dir, .every_steps = 100, .keep_last = 3, .on_nan = OnNan::flag};
  {
    Job job(settings);
    job.begin();
    job.train_to(150).weight() = not_a_number;
    EXPECT_THAT(job.train_to(500).kept(), ElementsAre(100, 500));
    EXPECT_THAT(job.steps_of(Kind::warning), ElementsAre(200, 300, 400, 500));
    EXPECT_THAT(read_file(dir / "current.json"), HasSubstr("step-00000100"));
  }
  Job job(settings);
  EXPECT_EQ(job.begin(), 100);
  EXPECT_THAT(job.steps_of(Kind::fell_back), ElementsAre(500));
  EXPECT_THAT(job.log(), HasSubstr("NaN in 'weight'"));
}

TEST_F(Health, OnlyUnhealthyCheckpointsIsAnError) {
  Job job({.dir = dir});
  job.begin();
  job.weight() = infinity;
  EXPECT_ERROR(job.train_to(1).checkpoints.on_train_end(), unhealthy, "diverged by step 1");
  EXPECT_ERROR(Job({.dir = dir}).begin(), none_usable, "infinity in 'weight'");
}

TEST_F(Health, ByDefaultTheNextHookThrowsAndTheRunNeitherFinishesNorExports) {
  Job job({.dir = dir, .every_steps = 2, .export_as = ExportType::bf16, .mode = Mode::sync});
  job.begin();
  job.train_to(2).weight() = not_a_number;
  EXPECT_ERROR(job.train_to(9), unhealthy, "diverged by step 4", "on_nan=flag");
  EXPECT_ERROR(job.checkpoints.on_train_end(), unhealthy, "diverged by step 4");
  EXPECT_FALSE(fs::exists(dir / "exports"));
  EXPECT_EQ(Job({.dir = dir}).begin(), 2);
}

TEST_F(Health, WithoutAFinalSaveTheEndStillLooks) {
  Job job({.dir = dir, .save_final = false});
  job.begin();
  job.train_to(2).weight() = not_a_number;
  EXPECT_ERROR(job.checkpoints.on_train_end(), unhealthy, "diverged by step 2", "'weight'");
}

TEST_F(Health, ARestoreEndsTheDivergence) {
  Job job({.dir = dir, .every_steps = 2});
  job.begin();
  job.train_to(3).weight() = not_a_number;
  job.step = job.checkpoints.restore().step;
  job.train_to(4).checkpoints.on_train_end();
  EXPECT_EQ(job.weight(), 4);
}

TEST_F(Health, NanInALocalSaveStopsTheRunToo) {
  Job job({.dir = dir, .local_dir = root / "local", .local_every_steps = 1});
  job.begin();
  job.train_to(2).checkpoints.wait();
  job.weight() = not_a_number;
  job.train_to(3).checkpoints.wait();
  EXPECT_ERROR(job.train_to(4).checkpoints.wait(), unhealthy, "diverged");
}

TEST_F(Health, RefuseFailsTheSaveAndIgnoreDoesNotLook) {
  Job refusing({.dir = dir, .on_nan = OnNan::refuse});
  refusing.optimizer["weight.moment"].back() = not_a_number;
  EXPECT_ERROR(refusing.run_to(1), unhealthy, "NaN in 'weight.moment'");
  EXPECT_THAT(names_in(dir), ElementsAre(".stepkeep-journal.json", ".stepkeep-lock"));

  Job ignoring({.dir = dir, .on_nan = OnNan::ignore});
  ignoring.weight() = not_a_number;
  EXPECT_EQ(ignoring.run_to(1).checkpoints.list()[0].unhealthy, "");
}

TEST_F(Health, RefusedStateDoesNotStandInTheWayOfARestore) {
  Job job({.dir = dir, .every_steps = 2, .on_nan = OnNan::refuse});
  job.begin();
  job.train_to(3).weight() = not_a_number;
  job.step = job.checkpoints.restore().step;
  EXPECT_EQ(job.train_to(4).weight(), 4);
  EXPECT_THAT(job.steps_of(Kind::failed), ElementsAre(3));
}

TEST(HealthOfBits, EveryFloatTypeIsCounted) {
  struct Case {
    DType dtype;
    std::uint64_t lowest_finite;
    std::uint64_t minus_infinity;  // Zero if the type has none.
    std::uint64_t nan;
  };
  for (const auto& [dtype, finite, infinite, nan] : std::vector<Case>{
           {DType::f16, 0xfbff, 0xfc00, 0x7c01},
           {DType::bf16, 0xff7f, 0xff80, 0xff81},
           {DType::f32, 0xff7f'ffff, 0xff80'0000, 0x7f80'0001},
           {DType::c64, 0xff7f'ffff, 0xff80'0000, 0x7f80'0001'0000'0000},
           {DType::f64, 0xffef'ffff'ffff'ffff, 0xfff0'0000'0000'0000, 0x7ff0'0000'0000'0001},
           {DType::f8_e5m2, 0xfb, 0xfc, 0x7d},
           {DType::f8_e4m3, 0xfe, 0, 0xff},
           {DType::f8_e4m3fnuz, 0xff, 0, 0x80},
           {DType::f8_e5m2fnuz, 0xff, 0, 0x80},
           {DType::f8_e8m0, 0xfe, 0, 0xff}}) {
    SCOPED_TRACE(to_string(dtype));
    const auto count = [type = dtype](std::uint64_t bits) {
      std::vector<std::uint64_t> words(37);
      words[5] = words.back() = bits;
      const auto found = count_non_finite(type, std::as_bytes(std::span(words)));
      return std::pair(found.nans, found.infinities);
    };
    EXPECT_THAT(count(finite), ::testing::Pair(0, 0));
    EXPECT_THAT(count(infinite), ::testing::Pair(0, infinite != 0 ? 2 : 0));
    EXPECT_THAT(count(nan), ::testing::Pair(2, 0));
  }
}

}  // namespace
}  // namespace stepkeep::test
