#include "policy/retention.hpp"

#include "reliability/forgery.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

class Keeping : public InScratchFolder {
 protected:
  Settings best_and_last{
      .dir = dir, .every_steps = 10, .keep_last = 1, .keep_best = 1, .best_metric = "loss"};

  static void evaluate_at(Job& job, Step step, double loss) {
    job.train_to(step).checkpoints.on_evaluation(step, {{"loss", loss}});
  }
};

TEST_F(Keeping, EverySecondsKeepsTheFirstOfEachSpanAndTheNewest) {
  Job({.dir = dir, .every_steps = 1, .name = "{step}"}).run_to(5);
  for (int step = 1; const auto* time : {"10:20", "10:59", "11:00", "11:30", "13:10"}) {
    const auto folder = dir / std::to_string(step++);
    auto manifest = parse_json(read_file(folder / "manifest.json"), "");
    manifest.at("created_at") = std::string("2020-01-01T") + time + ":00.000000Z";
    forge(folder, "manifest.json", dump_json(manifest));
  }
  Job job({.dir = dir, .every_steps = 1, .name = "{step}", .keep_every_seconds = 3600});
  EXPECT_THAT(job.run_to(7).kept(), ElementsAre(1, 3, 5, 6, 7));
}

TEST_F(Keeping, OrderComesFromStepsNotNamesOrFileTimes) {
  Job job({.dir = dir, .keep_last = 2, .name = "{step}"});
  for (const Step step : {9800, 9900, 10000}) {
    job.checkpoints.save(step);
    job.checkpoints.wait();
    for (const auto& info : job.checkpoints.list()) fs::last_write_time(info.path, {});
  }
  EXPECT_THAT(job.kept(), ElementsAre(9900, 10000));
  EXPECT_THAT(job.steps_of(Kind::pruned), ElementsAre(9800));
}

TEST_F(Keeping, BestSurvivesARestartAndAMove) {
  {
    Job job(best_and_last);
    job.begin();
    evaluate_at(job, 10, 0.1);
    evaluate_at(job, 20, 0.5);
    evaluate_at(job, 30, 0.4);
    EXPECT_THAT(job.kept(), ElementsAre(10, 30));
  }
  fs::rename(dir, best_and_last.dir = root / "moved");
  Job job(best_and_last);
  EXPECT_EQ(job.begin(), 30);
  evaluate_at(job, 40, 0.3);
  EXPECT_THAT(job.kept(), ElementsAre(10, 40));
  EXPECT_EQ(job.checkpoints.restore("Best").step, 10);
}

TEST_F(Keeping, LateMetricLeavesTheCheckpointUnchanged) {
  Job job(best_and_last);
  job.begin();
  job.train_to(10).checkpoints.wait();
  const auto before = contents_of(dir / "step-00000010");
  evaluate_at(job, 10, 0.1);
  EXPECT_THAT(job.train_to(20).kept(), ElementsAre(10, 20));
  EXPECT_EQ(contents_of(dir / "step-00000010"), before);
  EXPECT_EQ(job.checkpoints.list()[0].metrics, (Metrics{{"loss", 0.1}}));
  EXPECT_THAT(job.checkpoints.list()[1].metrics, IsEmpty());
}

TEST_F(Keeping, MetricAtAStepThatWasNotDueIsSavedOnlyIfItIsBest) {
  Job job(best_and_last);
  job.begin();
  evaluate_at(job, 3, 0.5);
  evaluate_at(job, 5, 0.2);
  evaluate_at(job, 7, 0.2);
  EXPECT_THAT(job.train_to(20).committed(), ElementsAre(3, 5, 10, 20));
  EXPECT_THAT(job.kept(), ElementsAre(5, 20));
  job.checkpoints.restore("best");
  EXPECT_EQ(job.weight(), 5);
}

TEST_F(Keeping, MetricBeforeItsStepsEnd) {
  Job job(best_and_last);
  job.begin();
  job.train_to(2).checkpoints.on_evaluation(3, {{"loss", 0.5}});
  EXPECT_THAT(job.train_to(10).kept(), ElementsAre(3, 10));
}

TEST_F(Keeping, MetricAfterAnEpochsEndSavesThatEpochAsComplete) {
  Job job(best_and_last);
  job.begin();
  job.train_to(3).checkpoints.on_epoch_end();
  evaluate_at(job, 3, 0.5);
  EXPECT_EQ(job.checkpoints.restore("best").epoch, 1);
}

TEST_F(Keeping, MetricOfTheFinalStepAfterTrainEnd) {
  Job job(best_and_last);
  job.begin();
  evaluate_at(job, 10, 0.5);
  job.train_to(15).checkpoints.on_train_end();
  evaluate_at(job, 15, 0.1);
  EXPECT_THAT(job.kept(), ElementsAre(15));
}

TEST_F(Keeping, BestMetricOfAStepThatIsGoneIsReported) {
  Job job(best_and_last);
  job.begin();
  job.train_to(5).checkpoints.on_evaluation(3, {{"loss", 0.1}});
  EXPECT_THAT(job.steps_of(Kind::skipped), ElementsAre(3));
}

TEST_F(Keeping, MisspeltMetricIsWarnedOfOnceWhenPruningBeginsOrAtTheEnd) {
  Job job(best_and_last);
  job.begin();
  job.train_to(10).checkpoints.on_evaluation(10, {{"val_loss", 1}});
  EXPECT_THAT(job.steps_of(Kind::warning), IsEmpty());
  EXPECT_EQ(job.train_to(20).steps_of(Kind::warning).size(), 1);
  EXPECT_THAT(job.log(), ::testing::ContainsRegex("'loss' has not been reported.*'val_loss'"));
  job.train_to(40).checkpoints.on_train_end();
  EXPECT_EQ(job.steps_of(Kind::warning).size(), 1);
  EXPECT_THAT(Job(best_and_last).run_to(41).log(), HasSubstr("Reported so far: nothing"));
}

TEST_F(Keeping, OtherMetricsMayComeBeforeTheOneThatRanks) {
  Job job(best_and_last);
  job.begin();
  job.train_to(5).checkpoints.on_evaluation(5, {{"rate", 1}});
  evaluate_at(job, 10, 1);
  job.train_to(40).checkpoints.on_train_end();
  EXPECT_THAT(job.steps_of(Kind::warning), IsEmpty());
  EXPECT_THAT(Job(best_and_last).run_to(45).steps_of(Kind::warning), IsEmpty());
}

TEST_F(Keeping, FirstEvaluationMayComeAfterPruningHasBegun) {
  Job job(best_and_last);
  job.begin();
  evaluate_at(job, 40, 1);
  EXPECT_THAT(job.steps_of(Kind::warning), IsEmpty());
}

TEST_F(Keeping, NanMetricNeverRanks) {
  Job job(best_and_last);
  job.begin();
  for (const double loss : {std::nan(""), 0.9, std::nan(""), 0.5, std::nan("")}) {
    evaluate_at(job, job.step + 10, loss);
  }
  EXPECT_THAT(job.kept(), ElementsAre(40, 50));
  EXPECT_TRUE(job.checkpoints.list()[0].best);
}

TEST_F(Keeping, UnionOfLastBestMilestonesAndTags) {
  best_and_last.keep_best = 2;
  best_and_last.best_mode = BestMode::max;
  best_and_last.keep_every_steps = 40;
  Job job(best_and_last);
  job.begin();
  job.train_to(5).checkpoints.save(5, {.tag = "warm"});
  job.train_to(6).checkpoints.save(6, {.folder = "named"});
  for (const double score : {1, 9, 2, 3, 8, 4, 5}) evaluate_at(job, job.step / 10 * 10 + 10, score);
  EXPECT_THAT(job.kept(), ElementsAre(5, 20, 40, 50, 70));
}

TEST_F(Keeping, PartialSaveDoesNotPushOutTheCompleteOne) {
  const Settings settings{.dir = dir, .every_steps = 100, .keep_last = 1};
  {
    Job job(settings);
    job.begin();
    job.train_to(150).checkpoints.save(150, {.skip = {{"optimizer"}}});
    EXPECT_THAT(job.kept(), ElementsAre(100, 150));
  }
  Job job(settings);
  EXPECT_EQ(job.begin(), 100);
  EXPECT_THAT(job.log(), HasSubstr("lacks the item 'optimizer'"));
  EXPECT_THAT(job.set_aside(), ElementsAre(150));
}

TEST_F(Keeping, FinalSaveCompletesAPartialSaveOfTheSameStep) {
  Job job({.dir = dir});
  job.begin();
  job.train_to(5).checkpoints.save(5, {.skip = {{"optimizer"}}});
  job.checkpoints.on_train_end();
  EXPECT_EQ(Job({.dir = dir}).begin(), 5);
}

TEST_F(Keeping, UsersCopyOfACheckpointIsLeftAlone) {
  const Settings settings{.dir = dir, .every_steps = 10, .keep_last = 1};
  Job(settings).run_to(10);
  fs::copy(dir / "step-00000010", dir / "backup");
  Job(settings).run_to(30);
  EXPECT_THAT(names_in(dir), ElementsAre(".stepkeep-journal.json", ".stepkeep-lock", "backup",
                                         "current.json", "step-00000030"));
}

TEST_F(Keeping, CheckpointDeletedByHandDoesNotCountAsKept) {
  Job job({.dir = dir, .every_steps = 10, .keep_last = 2});
  job.begin();
  job.train_to(20).checkpoints.wait();
  fs::remove_all(dir / "step-00000020");
  EXPECT_THAT(job.train_to(30).kept(), ElementsAre(10, 30));
}

TEST_F(Keeping, EarlierRunsBestDoesNotRankAfterAFreshStart) {
  {
    Job job(best_and_last);
    job.begin();
    evaluate_at(job, 20, 0.1);
  }
  best_and_last.resume = "never";
  best_and_last.on_existing = OnExisting::replace;
  Job job(best_and_last);
  job.begin();
  evaluate_at(job, 3, 0.9);
  EXPECT_THAT(job.train_to(10).kept(), ElementsAre(3, 10));
}

History random_history(std::mt19937& random) {
  History history(pick(random, 1, 12));
  Step step = 0;
  for (auto& entry : history) {
    entry.manifest.step = step += pick(random, 1, 3);
    entry.manifest.folder = entry.name = std::to_string(step);
    entry.manifest.partial = pick(random, 0, 3) == 0;
    if (pick(random, 0, 3) == 0) entry.manifest.unhealthy = "NaN";
    if (pick(random, 0, 7) == 0) entry.manifest.tag = "tag";
    if (pick(random, 0, 2) > 0) entry.manifest.metrics["m"] = pick(random, 0, 5);
  }
  return history;
}

TEST(KeepingProperties, NeverDropsTheNewestGoodOrTheBestAndNothingPilesUp) {
  const auto rank = [](const Entry& entry) {
    return std::pair(entry.manifest.metrics.at("m"), entry.manifest.partial);
  };
  std::mt19937 random(2);
  for (int trial = 0; trial < 3000; ++trial) {
    SCOPED_TRACE(trial);
    const auto history = random_history(random);
    const Retention rules{
        .keep_last = pick(random, 1, 3), .keep_best = pick(random, 1, 2), .best_metric = "m"};
    const auto dropped = to_prune(history, rules);
    History kept;
    const Entry* good = nullptr;
    const Entry* best = nullptr;
    for (const auto& entry : history) {
      const auto& metrics = entry.manifest.metrics;
      if (std::ranges::count(dropped, &entry) == 0) kept.push_back(entry);
      if (!entry.is_healthy()) continue;
      if (!entry.manifest.partial) good = &entry;
      if (!metrics.empty() && (best == nullptr || rank(entry) < rank(*best))) best = &entry;
    }
    ASSERT_EQ(std::ranges::count(dropped, good) + std::ranges::count(dropped, best), 0);
    ASSERT_THAT(to_prune(kept, rules), IsEmpty());
    ASSERT_TRUE(
        std::ranges::all_of(dropped, [](auto* entry) { return entry->manifest.tag.empty(); }));
    std::erase_if(kept, [](const Entry& entry) { return !entry.manifest.tag.empty(); });
    ASSERT_LE(std::ranges::count(kept, false, &Entry::is_healthy), 1);
    ASSERT_LE(std::ranges::count(kept, true, &Entry::is_healthy),
              *rules.keep_last + *rules.keep_best + 1);
    ASSERT_THAT(to_prune(history, {}), IsEmpty());
  }
}

using SecondProcess = InScratchFolder;

TEST_F(SecondProcess, RecordsMetricsOfSavedStepsAndNeitherPrunesNorKeepsTheLock) {
  Job({.dir = dir, .every_steps = 2}).run_to(6);
  Job evaluator({.dir = dir, .keep_best = 1, .best_metric = "loss"});
  evaluator.checkpoints.on_evaluation(2, {{"loss", 0.2}});
  evaluator.checkpoints.on_evaluation(3, {{"loss", 0.3}});
  evaluator.checkpoints.restore(4);
  evaluator.checkpoints.on_evaluation(4, {{"loss", 0.4}});
  EXPECT_THAT(evaluator.steps_of(Kind::skipped), ElementsAre(3));
  const auto listed = evaluator.checkpoints.list();
  ASSERT_EQ(listed.size(), 3);
  EXPECT_EQ(listed[0].metrics.at("loss"), 0.2);
  EXPECT_EQ(listed[1].metrics.at("loss"), 0.4);

  Job trainer({.dir = dir});
  trainer.begin();
  EXPECT_ERROR(evaluator.checkpoints.on_evaluation(6, {{"loss", 0.6}}), locked, "is being written");
}

}  // namespace
}  // namespace stepkeep::test
