// A run whose `dir` is in a bucket. tests/s3/ has it against a real server.

#include <future>

#include "support/core_test.hpp"
#include "support/memory_bucket.hpp"

namespace stepkeep::test {
namespace {

class BucketHome : public WithRanks {
 protected:
  Cloud cloud;

  static Settings in_bucket(Settings settings = {}) {
    settings.dir = "s3://bucket/run";
    settings.every_steps = 1;
    return settings;
  }
  std::unique_ptr<Job> start(Settings settings = {}) {
    auto job = std::make_unique<Job>(in_bucket(std::move(settings)), cloud.environment());
    job->begin();
    EXPECT_EQ(job->weight(), job->step);
    return job;
  }
  void run_to(Step last, Settings settings = {}) {
    start(std::move(settings))->train_to(last).checkpoints.on_train_end();
  }
};

TEST_F(BucketHome, SavesPrunesAndResumesWithoutAFolder) {
  WatchedFiles files;
  files.before = [](auto call, const Path& path) { ADD_FAILURE() << call << ' ' << path; };
  auto outside = cloud.environment();
  outside.disk = Disk(files);
  Job first(in_bucket({.keep_last = 2}), outside);
  first.run_to(3);
  EXPECT_THAT(first.log(), HasSubstr("committed step 3 (s3://bucket/run/step-00000003)"));
  EXPECT_THAT(cloud.folders(), ElementsAre("step-00000002", "step-00000003"));
  EXPECT_THAT(cloud.objects.at("current.json"), HasSubstr("step-00000003"));
  Job second(in_bucket(), outside);
  EXPECT_EQ(second.begin(), 3);
  EXPECT_EQ(second.weight(), 3);
  second.checkpoints.verify();
}

TEST_F(BucketHome, FallsBackRollsBackReplacesAndRanks) {
  run_to(4);
  cloud.objects.at("step-00000004/model.safetensors").back() ^= 1;
  cloud.objects.at("step-00000003/manifest.json").front() ^= 1;
  auto job = start({.best_metric = "loss", .on_existing = OnExisting::replace});
  EXPECT_EQ(job->step, 2);
  EXPECT_THAT(job->train_to(4).kept(), ElementsAre(1, 2, 3, 4));
  job->checkpoints.on_evaluation(4, {{"loss", 1}});
  job->step = job->checkpoints.rollback(3).step;
  EXPECT_THAT(job->kept(), ElementsAre(1, 2, 3));
  job->optimizer["weight.moment"][0] = 7;
  const auto path = job->checkpoints.save(3);
  job->checkpoints.on_evaluation(3, {{"loss", 2}});
  EXPECT_THAT(job->kept(), ElementsAre(1, 2, 3));
  job.reset();

  Job reader(in_bucket({.best_metric = "loss"}), cloud.environment());
  EXPECT_EQ(reader.checkpoints.restore("best").path, path);
  EXPECT_EQ(reader.optimizer["weight.moment"][0], 7);
  EXPECT_EQ(reader.set_aside().size(), 3);
}

TEST_F(BucketHome, TheJobThatStartsLastTakesOverAndAReaderDoesNot) {
  const auto first = start();
  first->train_to(1).checkpoints.wait();
  Job evaluator(in_bucket(), cloud.environment());
  evaluator.checkpoints.restore();
  evaluator.checkpoints.on_evaluation(1, {{"loss", 1}});
  EXPECT_THAT(first->train_to(2).committed(), ElementsAre(1, 2));
  EXPECT_EQ(first->checkpoints.list().front().metrics.at("loss"), 1);

  const auto second = start();
  EXPECT_ERROR(first->train_to(3).checkpoints.wait(), locked, "taken over by another job");
  EXPECT_THAT(second->train_to(3).committed(), ElementsAre(3));
}

TEST_F(BucketHome, ItsOnlyCheckpointIsKeptThoughItHasLostItsChecksums) {
  run_to(1);
  cloud.objects.erase("step-00000001/XXH128SUMS");
  const auto before = cloud.objects;
  EXPECT_ERROR(start(), none_usable, "XXH128SUMS");
  EXPECT_EQ(cloud.objects, before);
}

TEST_F(BucketHome, AGarbledDownloadStaysOutOfTheIndex) {
  for (const std::string file : {"step-00000001/manifest.json", "step-00000001/XXH128SUMS"}) {
    cloud.objects.clear();
    run_to(1);
    cloud.objects.erase(".stepkeep-index");
    const auto intact = cloud.objects.at(file);
    cloud.before_each_request([&, reads = 0](auto call, const std::string& key) mutable {
      cloud.objects[file] = intact;
      if (call == "read" && key == file && reads++ == 0) cloud.objects[file][5] ^= 1;
    });
    run_to(2);
    cloud.before_each_request({});
    Job(in_bucket(), cloud.environment()).checkpoints.verify("1");
  }
}

TEST_F(BucketHome, OfTwoJobsNeverBothCommitWhereverTheSecondStarts) {
  bool has_met = true;
  for (int number = 0; has_met && !HasFailure(); ++number) {
    SCOPED_TRACE(number);
    cloud.objects.clear();
    const auto first = start({.mode = Mode::sync, .threads = 1});
    first->train_to(1);
    std::unique_ptr<Job> second;
    cloud.before = [&, countdown = number](auto, const auto&) mutable {
      if (countdown-- != 0) return;
      cloud.mutex.unlock();  // This request is late.
      second = start();
      cloud.mutex.lock();
    };
    std::ignore = fails([&] { first->train_to(2); }, ErrorCode::locked, {});
    cloud.before = {};
    has_met = second != nullptr;
    if (!has_met) break;
    EXPECT_EQ(second->step, first->committed().back()) << first->log();
    EXPECT_THAT(second->train_to(3).kept(), ElementsAre(1, 2, 3)) << second->log();
    EXPECT_THAT(start()->kept(), ElementsAre(1, 2, 3));
  }
}

TEST_F(BucketHome, AFailureAtAnyRequestLosesNothingAndIsMadeUpFor) {
  for (const auto cause : {std::errc::io_error, std::errc::resource_unavailable_try_again}) {
    bool has_struck = true;
    for (int number = 0; has_struck && !HasFailure();
         number += cause == std::errc::io_error ? 1 : 3) {
      SCOPED_TRACE(number);
      cloud.objects.clear();
      const auto job = start({.keep_last = 1, .mode = Mode::sync, .threads = 1});
      job->train_to(1);
      int countdown = number;
      cloud.before_each_request([&](auto, const auto&) {
        if (countdown-- == 0) throw Error(ErrorCode::io, "refused", std::make_error_code(cause));
      });
      const bool has_failed = fails([&] { job->train_to(2); }, ErrorCode::io, {"refused"});
      cloud.before_each_request({});
      has_struck = countdown < 0;
      EXPECT_TRUE(!has_failed || cause == std::errc::io_error) << "A busy server is outwaited";
      Job reader(in_bucket(), cloud.environment());
      EXPECT_GE(reader.checkpoints.restore().step, job->committed().back());
      job->train_to(3).checkpoints.on_train_end();
      for (int starts = 0; starts < 2; ++starts) EXPECT_EQ(start()->step, 3);
      EXPECT_THAT(cloud.folders(), ElementsAre("step-00000003"));
    }
  }
}

TEST_F(BucketHome, EachRankSendsAndFetchesItsOwnPartOnce) {
  constexpr std::int64_t elements = 2'500'000;  // Two parts of an upload.
  const auto with_shard = [&](const Rank& rank, const std::function<void(RankJob&)>& program) {
    RankJob job(rank, in_bucket(), cloud.environment());
    Toy shard;
    shard.add("rows", {elements}, Role::parameter, -1);
    shard.part("rows").slice = {.whole = {3 * elements}, .offset = {rank.world.rank * elements}};
    job.checkpoints.track("shard", shard);
    job.checkpoints.track_writer(
        "own",
        [&](const Path& to) { write_file(to / "own" / std::to_string(rank.world.rank), "x"); },
        Sharing::per_rank);
    if (job.begin() == 0) shard["rows"].assign(elements, static_cast<float>(rank.world.rank));
    EXPECT_EQ(std::ranges::count(shard["rows"], rank.world.rank), elements);
    program(job);
    job.checkpoints.on_train_end();
  };
  launch(3, [&](const Rank& rank) { with_shard(rank, [](RankJob& job) { job.train_to(2); }); });
  EXPECT_EQ(cloud.objects.at("step-00000002/own/2"), "x");
  cloud.bytes_read = 0;
  launch(3, [&](const Rank& rank) {
    with_shard(rank, [](const RankJob& job) { EXPECT_EQ(job.step, 2); });
  });
  EXPECT_LT(cloud.bytes_read, 1.05 * 3 * elements * sizeof(float));
}

TEST_F(BucketHome, NoBitThatFlipsInAnyDownloadIsLoaded) {
  const auto open = [&](Verify method) {
    auto job = std::make_unique<Job>(in_bucket({.max_staging_bytes = 1'000'000, .verify = method}),
                                     cloud.environment());
    job->model.add("large", {300'000});
    return job;
  };
  open(Verify::fast)->run_to(1);
  auto& object = cloud.objects.at("step-00000001/model.safetensors");
  const auto intact = object;
  for (const auto method : {Verify::fast, Verify::sha256}) {
    for (int first_bad = 0; first_bad < 12; ++first_bad) {
      const auto job = open(method);
      cloud.before = [&, reads = 0](std::string_view call, const std::string& key) mutable {
        if (call != "read" || !key.ends_with("/model.safetensors")) return;
        object = intact;
        if (reads++ >= first_bad) object.back() ^= 1;
      };
      const bool is_refused =
          fails([&] { job->checkpoints.restore(1); }, ErrorCode::checksum_mismatch, {});
      EXPECT_TRUE(is_refused || (job->weight() == 1 && job->model["large"].back() == 0))
          << first_bad;
    }
  }
}

TEST_F(BucketHome, AMetricThatIsRecordedDuringAnUploadStays) {
  const auto job = start({.local_dir = root, .local_every_steps = 100});
  job->train_to(1).checkpoints.wait();
  cloud.is_slow = true;
  job->train_to(2);
  Job evaluator(in_bucket(), cloud.environment());
  evaluator.checkpoints.on_evaluation(1, {{"loss", 1}});
  cloud.is_slow = false;
  job->checkpoints.wait();
  EXPECT_EQ(evaluator.checkpoints.list().front().metrics.size(), 1);
}

TEST_F(BucketHome, HoldsExportsAndServesAsAnotherRunsStart) {
  const auto job = start();
  const auto exported = job->train_to(2).checkpoints.export_weights();
  EXPECT_EQ(exported, "s3://bucket/run/exports/step-00000002");
  EXPECT_EQ(job->checkpoints.export_weights(), exported);

  Job next({.dir = dir, .init_from = "S3:/bucket/run/"}, cloud.environment());
  EXPECT_EQ(next.begin(), 2);
  next.weight() = 0;
  next.checkpoints.load_weights("s3://bucket/run");
  EXPECT_EQ(next.weight(), 2);
  EXPECT_THAT(job->train_to(3).committed(), ElementsAre(1, 2, 3));
}

TEST_F(BucketHome, WorksBehindAFastTier) {
  Settings settings{
      .dir = "s3://bucket/run", .every_steps = 5, .local_dir = root, .local_every_steps = 1};
  {
    Job job(settings, cloud.environment());
    job.begin();
    job.train_to(7);
  }
  EXPECT_EQ(Job(settings, cloud.environment()).begin(), 7);
  settings.local_dir = root / "elsewhere";
  EXPECT_EQ(Job(settings, cloud.environment()).begin(), 5);
}

}  // namespace
}  // namespace stepkeep::test
