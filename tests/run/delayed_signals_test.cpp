// SIGTERM and Ctrl-C under the default settings. The Python tests end real processes with them.

#include <csignal>

#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

std::atomic<int> handled = 0;

/// Its handler stands for a runtime's, so that a signal which is let through ends nothing.
class DelayedSignals : public WithRanks {
 protected:
  DelayedSignals() { handled = 0; }
  ~DelayedSignals() override { std::signal(SIGTERM, earlier_); }

  static void begin(Job& job) {
    job.checkpoints.set_runtime_handler(SIGTERM);
    job.begin();
  }

 private:
  sighandler_t earlier_ = std::signal(SIGTERM, [](int) { ++handled; });
};

TEST_F(DelayedSignals, ActOnceTheStepIsDurableHoweverOftenTheyCome) {
  Job job({.dir = dir});
  begin(job);
  job.train_to(3);
  std::raise(SIGTERM);
  std::raise(SIGTERM);
  job.checkpoints.on_step_end(3);  // A micro-batch.
  EXPECT_EQ(handled, 0);
  EXPECT_FALSE(job.update().stop);
  EXPECT_EQ(handled, 1);
  EXPECT_THAT(saved_steps(), ElementsAre(4));

  job.update();  // A program that outlives one signal is covered for the next.
  std::raise(SIGTERM);
  job.checkpoints.poll();
  EXPECT_EQ(handled, 2);
  EXPECT_THAT(saved_steps(), ElementsAre(4, 5));
}

TEST_F(DelayedSignals, AreNeverLostWhenTrainingEndsFirst) {
  Job job({.dir = dir});
  begin(job);
  job.train_to(3);
  std::raise(SIGTERM);
  job.checkpoints.on_train_end();
  EXPECT_EQ(handled, 1);
  EXPECT_THAT(saved_steps(), ElementsAre(3));
  begin(job);
  std::raise(SIGTERM);
  job.checkpoints.on_failure();
  EXPECT_EQ(handled, 2);
}

TEST_F(DelayedSignals, WaitForEveryCheckpointerOfTheProcess) {
  Job first({.dir = dir});
  Job second({.dir = root / "second"});
  begin(first);
  begin(second);
  std::raise(SIGTERM);
  first.update();
  EXPECT_EQ(handled, 0);
  second.update();
  EXPECT_EQ(handled, 1);
  EXPECT_THAT(first.kept(), ElementsAre(1));
  EXPECT_THAT(second.kept(), ElementsAre(1));
}

TEST_F(DelayedSignals, AHandlerOfTheProgramsOwnIsLeftAlone) {
  Job job({.dir = dir});
  job.begin();
  std::raise(SIGTERM);
  EXPECT_EQ(handled, 1);
  job.checkpoints.on_failure();

  Job later({.dir = dir});
  begin(later);
  std::signal(SIGTERM, SIG_IGN);
  later.checkpoints.on_train_end();
  EXPECT_EQ(std::signal(SIGTERM, SIG_IGN), SIG_IGN);
}

TEST_F(DelayedSignals, AllRanksSaveForASignalThatOneHolds) {
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .save_final = false});
    begin(job);
    job.train_to(2);
    if (rank.is(1)) std::raise(SIGTERM);
    while (std::ranges::count(job.events, Kind::committed, &Event::kind) == 0)
      job.train_to(job.step + 1);
    job.checkpoints.on_train_end();
  });
  EXPECT_EQ(handled, 1);
  EXPECT_THAT(saved_steps(), Not(IsEmpty()));
}

using Exiting = WithRanks;

TEST_F(Exiting, RanksSaveIfAllEndAndOneThatExitsAloneDoesNotWaitForTheOthers) {
  launch(2, [&](const Rank& rank) {
    RankJob together(rank, {.dir = dir});
    together.begin();
    together.train_to(2);
    rank.is(0) ? together.checkpoints.on_exit() : together.checkpoints.on_train_end();

    RankJob job(rank, {.dir = dir});
    job.begin();
    job.train_to(4);
    if (rank.is(0)) job.checkpoints.on_exit();
    rank.synchronize();  // As in a collective call, which only the other's exit ends.
    job.checkpoints.on_failure();
  });
  EXPECT_THAT(saved_steps(), ElementsAre(2));
}

}  // namespace
}  // namespace stepkeep::test
