// The saves of a loop that names no trigger.

#include "io/environment.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

class AutomaticSaves : public WithRanks {
 protected:
  /// Each step takes five minutes.
  Job& train(Job& job, Step last) {
    while (job.step < last) {
      time = time + 300;
      job.update();
      job.checkpoints.wait();
    }
    return job;
  }

  std::atomic<double> time = 0;
  Environment clock{.now = [this] { return time.load(); }};
};

TEST_F(AutomaticSaves, ComeEveryFifteenMinutesAndTheNewestTwoStay) {
  Job job({.dir = dir}, clock);
  job.begin();
  EXPECT_THAT(train(job, 13).committed(), ElementsAre(3, 6, 9, 12));
  EXPECT_THAT(job.kept(), ElementsAre(9, 12));
  job.checkpoints.on_train_end();
  EXPECT_THAT(job.kept(), ElementsAre(9, 12, 13));
}

TEST_F(AutomaticSaves, AnyTriggerOrOffEndsThem) {
  int runs = 0;
  for (const auto* setting : {"every_seconds=off", "every_seconds=none", "every_steps=100",
                              "every_epochs=1", "at_steps=100", "every_seconds=1d"}) {
    Settings settings{.dir = root / std::to_string(++runs)};
    settings.set(setting);
    Job job(settings, clock);
    job.begin();
    EXPECT_THAT(train(job, 7).committed(), IsEmpty()) << setting;
  }
  Settings passed_on{.dir = dir};
  passed_on.merge({{"every_seconds", nullptr}});
  EXPECT_EQ(effective_settings(passed_on).at("every_seconds"), 900.0);
  EXPECT_EQ(effective_settings({.dir = dir, .every_seconds = off}).at("every_seconds"), nullptr);
}

TEST_F(AutomaticSaves, CanBeAskedForBesideATrigger) {
  Settings settings{.dir = dir, .every_steps = 10};
  settings.set("every_seconds=auto");
  Job job(settings, clock);
  job.begin();
  EXPECT_THAT(train(job, 13).kept(), ElementsAre(9, 10, 13));
}

TEST_F(AutomaticSaves, NeverDisplaceTheProgramsOwn) {
  for (const auto keep_last : {std::optional<std::int64_t>(), std::optional<std::int64_t>(3)}) {
    Job job({.dir = root / std::to_string(keep_last.value_or(0)), .keep_last = keep_last}, clock);
    job.begin();
    train(job, 1).checkpoints.save(1);
    const auto expected =
        keep_last ? std::vector<Step>{1, 7, 10, 13} : std::vector<Step>{1, 10, 13};
    EXPECT_EQ(train(job, 13).kept(), expected);
  }
}

TEST_F(AutomaticSaves, GiveWayToASaveOfTheSameStepThatTheProgramAsksFor) {
  {
    Job job({.dir = dir}, clock);
    job.begin();
    train(job, 3).checkpoints.save(3);
    train(job, 6).checkpoints.request_save();
    job.checkpoints.on_epoch_end();
    train(job, 9).checkpoints.on_train_end();
  }
  Job longer({.dir = dir}, clock);
  longer.begin();
  EXPECT_THAT(train(longer, 21).kept(), ElementsAre(3, 6, 9, 18, 21));
}

TEST_F(AutomaticSaves, RanksMakeThemTogether) {
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .save_final = false}, clock);
    job.begin();
    while (std::ranges::count(job.events, Kind::started, &Event::kind) < 4) {
      if (rank.is(0)) time = time + 300;
      job.train_to(job.step + 1);
      rank.synchronize();
    }
    job.checkpoints.on_train_end();
  });
  EXPECT_EQ(saved_steps().size(), 2);
}

}  // namespace
}  // namespace stepkeep::test
