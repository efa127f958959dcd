// `max_overhead`.

#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

using Overhead = WithRanks;

/// Each capture takes a time on the test's clock.
struct Slow final : Stateful {
  std::function<void()> on_capture = [] {};

  State capture() override {
    on_capture();
    return {.value = 1};
  }
};

TEST_F(Overhead, StaysWithinItsBudgetAndUsesMostOfIt) {
  struct Costs {
    double stall;
    double slowdown;  ///< Of the step after the save.
  };
  for (const auto [stall, slowdown] : {Costs{0.5, 0}, Costs{0.05, 1}}) {
    SCOPED_TRACE(stall);
    fs::remove_all(root / "run");
    std::atomic<double> clock = 0;
    double spent = 0;
    int saves = 0;
    Slow item;
    Job job({.dir = dir, .keep_last = 1, .mode = Mode::sync, .max_overhead = 0.02},
            Environment{.now = [&] { return clock.load(); }});
    job.checkpoints.track("slow", item);
    job.begin();
    job.update();
    double delay = 0;
    item.on_capture = [&] {
      clock += stall;
      delay = slowdown;
      spent += stall + slowdown;
      ++saves;
    };
    std::mt19937 random(3);
    while (saves < 50) {
      const bool evaluates = job.step % 100 == 50;
      clock += 0.01 * pick(random, 80, 120) + std::exchange(delay, 0) + (evaluates ? 30 : 0);
      job.update();
    }
    EXPECT_LT(spent / clock, 1.25 * 0.02);
    EXPECT_GT(spent / clock, 0.5 * 0.02);
  }
}

TEST_F(Overhead, GoesToTheFastTierAtOneStepOnAllRanks) {
  std::array<std::vector<Step>, 2> saved;
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .local_dir = root / "node", .max_overhead = 0.9});
    job.begin();
    while (job.steps_of(Kind::saved_locally).size() < 3) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      job.train_to(job.step + 1);
    }
    saved.at(rank.world.rank) = job.steps_of(Kind::saved_locally);
    EXPECT_THAT(job.committed(), IsEmpty());
    job.checkpoints.on_train_end();
  });
  EXPECT_EQ(saved[0], saved[1]);
}

TEST_F(Overhead, IsTypedAsAPercentageOrAShare) {
  for (const auto* typed : {"2%", " 2 % ", "0.02", "2e-2"}) {
    Settings settings;
    settings.set(std::string("max_overhead=") + typed);
    EXPECT_DOUBLE_EQ(settings.max_overhead.value_or(0), 0.02);
  }
  EXPECT_ERROR(Settings().set("max_overhead=2s"), invalid_setting, "such as 2%");
  EXPECT_ERROR(Checkpointer({.dir = dir, .max_overhead = 2}), invalid_setting, "write 2%");
  EXPECT_ERROR(Checkpointer({.dir = dir, .local_every_steps = 2}), invalid_setting, "local_dir");
}

}  // namespace
}  // namespace stepkeep::test
