#include "stepkeep/early_stopping.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

/// Counts steps, as a weight average counts its updates, and records what it hears.
struct Counter : Callback {
  Step updates = 0;
  Step fail_at = -1;
  Step stop_at = -1;
  std::string name = "counter";
  std::vector<std::pair<Step, Step>> restores;  ///< The step, and `updates` at that moment.
  std::vector<Step> commits;

  Start on_train_begin() override {
    updates = 0;
    return {};
  }
  Control on_step_end(Step step) override {
    if (step == fail_at) throw Error(ErrorCode::callback_failed, "the counter has failed");
    ++updates;
    return {.stop = step == stop_at};
  }
  NamedItem checkpoint_state() override { return {name, std::make_shared<Value<Step>>(updates)}; }
  void on_restore(const Start& start) override { restores.emplace_back(start.step, updates); }
  void on_commit(const Event& commit) override { commits.push_back(commit.step); }
};

enum class Place : std::uint8_t { first, last, nested };

struct ListJob : Job {
  Counter counter;
  CallbackList inner;
  CallbackList list;

  explicit ListJob(Settings settings, Place place = Place::first) : Job(std::move(settings)) {
    if (place != Place::last)
      list.add(place == Place::first ? static_cast<Callback&>(checkpoints) : inner);
    list.add(counter);
    if (place != Place::first) (place == Place::last ? list : inner).add(checkpoints);
  }

  Control update() {
    list.on_before_optimizer_step();
    weight() += 1;
    return list.on_step_end(++step);
  }
  ListJob& train_to(Step last) {
    step = list.on_train_begin().step;
    while (step < last && !update().stop) {
    }
    return *this;
  }
};

class InAnyOrder : public InScratchFolder, public ::testing::WithParamInterface<Place> {};

TEST_P(InAnyOrder, ACheckpointHoldsAStepThatEveryCallbackHasFinished) {
  const Settings settings{.dir = dir, .every_steps = 10};
  ListJob(settings, GetParam()).train_to(15).list.on_failure();
  ListJob job(settings, GetParam());
  job.train_to(20).list.on_train_end();
  EXPECT_EQ(job.counter.updates, 20);
  EXPECT_THAT(job.counter.restores, ElementsAre(std::pair(10, 10)));
  EXPECT_THAT(job.counter.commits, ElementsAre(20));
}

TEST_P(InAnyOrder, AStepInWhichACallbackThrowsIsNotSaved) {
  ListJob job({.dir = dir, .every_steps = 5}, GetParam());
  job.counter.fail_at = 10;
  EXPECT_ERROR(job.train_to(20), callback_failed, "the counter has failed");
  EXPECT_ERROR(job.checkpoints.save(10), invalid_use, "a callback has failed");
  job.list.on_train_end();
  EXPECT_THAT(job.kept(), ElementsAre(5));
  EXPECT_THAT(job.log(), HasSubstr("skipped step 10"));
}

TEST_P(InAnyOrder, ALoopThatGoesOnAfterAFailureSavesItsNextStep) {
  ListJob job({.dir = dir, .every_steps = 5}, GetParam());
  job.counter.fail_at = 5;
  EXPECT_THROW(job.train_to(20), Error);
  job.list.poll();
  job.update();
  job.update();
  EXPECT_THAT(job.kept(), ElementsAre(6));
}

TEST_P(InAnyOrder, AnothersStopSavesTheStepAndExportsOnlyAtTheLastOne) {
  const Settings settings{
      .dir = dir, .total_steps = 6, .save_final = false, .export_as = ExportType::bf16};
  for (const Step stop_at : {4, 6}) {
    ListJob job(settings, GetParam());
    job.counter.stop_at = stop_at;
    job.train_to(100).list.on_train_end();
    EXPECT_EQ(job.kept().back(), stop_at);
    EXPECT_EQ(fs::exists(dir / "exports"), stop_at == 6);
  }
}

INSTANTIATE_TEST_SUITE_P(Checkpointer, InAnyOrder,
                         ::testing::Values(Place::first, Place::last, Place::nested));

using Callbacks = WithRanks;

TEST_F(Callbacks, ListRunsATrainersOwnCallbacksBesideTheCheckpointer) {
  struct EarlyStop : Callback {
    Control on_step_end(Step step) override { return {.stop = step == 8}; }
    void on_train_end() override { throw Error(ErrorCode::callback_failed, "tracker is down"); }
  } early_stop;
  Job({.dir = dir}).run_to(5);
  Job job({.dir = dir});
  CallbackList callbacks;
  callbacks.add(early_stop);
  callbacks.add(job.checkpoints);
  auto step = callbacks.on_train_begin().step;
  EXPECT_EQ(step, 5);
  while (!callbacks.on_step_end(++step).stop) {
  }
  EXPECT_ERROR(callbacks.on_train_end(), callback_failed, "tracker");
  EXPECT_THAT(job.kept(), ElementsAre(5, 8));
}

TEST_F(Callbacks, HearOfARollbackInMidRun) {
  ListJob job({.dir = dir, .every_steps = 2});
  job.train_to(5).checkpoints.rollback(2);
  EXPECT_THAT(job.counter.restores, ElementsAre(std::pair(2, 2)));
}

TEST_F(Callbacks, MayCallTheCheckpointerWhereverTheyStand) {
  Job job({.dir = dir, .every_steps = 1});
  struct Exporter : Callback {
    Checkpointer* checkpoints = nullptr;
    Control on_step_end(Step step) override {
      checkpoints->set_progress(step);
      checkpoints->export_weights();
      return {};
    }
  } exporter;
  exporter.checkpoints = &job.checkpoints;
  CallbackList list;
  list.add(exporter);
  list.add(job.checkpoints);
  list.on_train_begin();
  list.on_before_optimizer_step();
  list.on_step_end(1);
  list.on_train_end();
  EXPECT_TRUE(fs::exists(dir / "exports/step-00000001"));
  EXPECT_EQ(job.checkpoints.restore().progress, 1);
}

TEST_F(Callbacks, TwoWithOneNameAreRefused) {
  ListJob job({.dir = dir});
  Counter twin;
  EXPECT_ERROR(job.list.add(twin), invalid_use, "'counter'", "tracked already");
  twin.name = "twin";
  job.list.add(twin);
  job.train_to(3).list.on_train_end();
  EXPECT_THAT(job.checkpoints.list()[0].items, ::testing::IsSupersetOf({"counter", "twin"}));
}

TEST_F(Callbacks, ACheckpointerOutlivesItsList) {
  Job job({.dir = dir});
  {
    struct : Callback {
      void on_commit(const Event&) override { ADD_FAILURE(); }
    } gone;
    CallbackList list;
    list.add(gone);
    list.add(job.checkpoints);
  }
  EXPECT_THAT(job.run_to(1).committed(), ElementsAre(1));
}

TEST_F(Callbacks, AFailureOrAStopOnOneRankCountsOnAll) {
  launch(2, [&](const Rank& rank) {
    ListJob job({.dir = dir, .every_steps = 2, .export_as = ExportType::bf16});
    job.checkpoints.join(rank.world);
    if (rank.is(1)) job.counter.fail_at = 2, job.counter.stop_at = 5;
    job.list.on_train_begin();
    while (job.step < 5) best_effort([&] { job.update(); });
    job.list.on_train_end();
  });
  EXPECT_THAT(saved_steps(), ElementsAre(3, 4, 5));
  EXPECT_FALSE(fs::exists(dir / "exports"));
}

/// Evaluates at every second step. Returns the step at which it stopped or was killed.
Step train_with_early_stopping(const fs::path& dir, bool evaluates_first, Step killed_at,
                               std::int64_t patience = 3) {
  const std::vector<double> losses{0, 9, 7, 8, 5, 4.95, not_a_number, 6, 7, 8};
  Job job({.dir = dir, .every_steps = 1});
  EarlyStopping early({.metric = "loss", .patience = patience, .min_delta = 0.1});
  CallbackList list;
  list.add(job.checkpoints);
  list.add(early);
  auto step = list.on_train_begin().step;
  const auto evaluate = [&] {
    return step % 2 == 0 && list.on_evaluation(step, {{"loss", losses.at(step / 2)}}).stop;
  };
  for (bool stop = list.poll().stop; !stop && step != killed_at;) {
    list.on_before_optimizer_step();
    ++step;
    stop = (evaluates_first && evaluate()) || list.on_step_end(step).stop ||
           (!evaluates_first && evaluate());
  }
  step == killed_at ? list.on_failure() : list.on_train_end();
  return step;
}

TEST_F(Callbacks, EarlyStoppingStopsAtTheSameStepWhereverTheRunWasKilled) {
  for (const bool evaluates_first : {true, false}) {
    for (Step killed_at = 1; killed_at <= 14; ++killed_at) {
      fs::remove_all(dir);
      EXPECT_EQ(train_with_early_stopping(dir, evaluates_first, killed_at), killed_at);
      EXPECT_EQ(train_with_early_stopping(dir, evaluates_first, -1), 14) << killed_at;
    }
    EXPECT_EQ(train_with_early_stopping(dir, evaluates_first, -1, 4), 16) << "with more patience";
  }
}

TEST_F(Callbacks, EarlyStoppingCountsAStepOnceAndCanMaximise) {
  EarlyStopping early({.metric = "accuracy", .mode = BestMode::max, .patience = 2});
  early.on_step_end(9);
  for (const Step step : {1, 2, 2}) {
    EXPECT_FALSE(early.on_evaluation(step, {{"accuracy", 1.0 / static_cast<double>(step)}}).stop);
  }
  EXPECT_TRUE(early.on_evaluation(3, {{"accuracy", 1}}).stop);
  EXPECT_EQ(early.best(), 1);
  EXPECT_ERROR(EarlyStopping({.metric = "loss", .patience = 0}), invalid_use, "patience");
}

TEST_F(Callbacks, EarlyStoppingWarnsOfAMetricThatNeverCame) {
  ListJob job({.dir = dir});
  EarlyStopping early({.metric = "lsos", .mode = BestMode::min});
  job.list.add(early);
  job.train_to(1).list.on_evaluation(1, {{"loss", 1}});
  job.list.on_train_end();
  EXPECT_THAT(job.log(), HasSubstr("'lsos' was never reported"));
}

TEST_P(InAnyOrder, StateFromAnExplicitRestoreOutlastsTheStart) {
  ListJob({.dir = dir, .every_steps = 5}, GetParam()).train_to(10).list.on_train_end();
  for (const Step step : {10, 5}) {
    ListJob job({.dir = dir}, std::min(GetParam(), Place::last));
    step == 10 ? job.checkpoints.restore() : job.checkpoints.rollback(step);
    EXPECT_EQ(job.list.on_train_begin().step, step);
    EXPECT_EQ(job.counter.updates, step);
  }
}

TEST_P(InAnyOrder, TheFinalCheckpointHoldsStateAsItWasBeforeTheEnd) {
  struct Tidy : Counter {
    void on_train_end() override { updates = -1; }
  } tidy;
  Job job({.dir = dir});
  CallbackList list;
  if (GetParam() == Place::last) list.add(tidy);
  list.add(job.checkpoints);
  if (GetParam() != Place::last) list.add(tidy);
  list.on_train_begin();
  list.on_step_end(1);
  list.on_train_end();
  job.checkpoints.restore();
  EXPECT_EQ(tidy.updates, 1);
}

TEST_F(Callbacks, ThoseWithStateHearOfAFailureLastAndAfterTheSaveInProgress) {
  struct Plain : Callback {
    bool has_heard = false;
    void on_failure() noexcept override { has_heard = true; }
  } plain;
  struct Tidy : Counter {
    const Plain* other = nullptr;
    bool was_last = false;
    void on_failure() noexcept override { was_last = other->has_heard && !commits.empty(); }
  } tidy;
  tidy.other = &plain;
  Job job({.dir = dir, .every_steps = 1});
  CallbackList list;
  list.add(tidy);
  list.add(job.checkpoints);
  list.add(plain);
  list.on_train_begin();
  list.on_step_end(1);
  list.on_failure();
  EXPECT_TRUE(tidy.was_last);
}

TEST_P(InAnyOrder, AFailureBeforeTheStepsEndLeavesItUnsavedToo) {
  struct Failing : Callback {
    bool fails = true;
    void on_before_optimizer_step() override {
      if (std::exchange(fails, false)) throw Error(ErrorCode::callback_failed, "early");
    }
  } failing;
  ListJob job({.dir = dir, .every_steps = 1}, GetParam());
  job.list.add(failing);
  EXPECT_ERROR(job.train_to(1), callback_failed, "early");
  job.list.on_step_end(++job.step);
  job.update();
  EXPECT_THAT(job.kept(), ElementsAre(2));
}

}  // namespace
}  // namespace stepkeep::test
