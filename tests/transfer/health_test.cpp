#include "transfer/health.hpp"

#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

using Health = InScratchFolder;

TEST_F(Health, UnhealthyCheckpointsNeitherPushOutTheHealthyOneNorPileUp) {
  const Settings settings{.dir = dir, .every_steps = 100, .keep_last = 3};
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
  job.weight() = infinity;
  job.run_to(1);
  EXPECT_ERROR(Job({.dir = dir}).begin(), none_usable, "infinity in 'weight'");
}

TEST_F(Health, RefuseFailsTheSaveAndIgnoreDoesNotLook) {
  Job refusing({.dir = dir, .on_nan = OnNan::refuse});
  refusing.optimizer["weight.moment"].back() = not_a_number;
  EXPECT_ERROR(refusing.run_to(1), unhealthy, "NaN in 'weight.moment'");
  EXPECT_THAT(names_in(dir), ElementsAre(".stepkeep-lock"));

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
