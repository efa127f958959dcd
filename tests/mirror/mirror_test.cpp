#include <sys/wait.h>
#include <unistd.h>

#include "format/journal.hpp"
#include "mirror/mirroring.hpp"

namespace stepkeep::test {
namespace {

using ::testing::StartsWith;

TEST_F(Mirroring, ARunOnAnEmptyDiskCarriesOnFromTheBucket) {
  write_file(root / "tokens" / "deep" / "empty", "");
  const auto prepare = [&](Job& job) -> auto& {
    job.checkpoints.track_files("tokens", root / "tokens");
    return job.model.add("large", {9'000'000});  // Three parts.
  };
  Job first(mirrored(), cloud.environment());
  auto& saved = prepare(first);
  std::iota(saved.begin(), saved.end(), 0.F);
  EXPECT_THAT(first.run_to(3).steps_of(Kind::uploaded), ElementsAre(3));
  const auto before = contents_of(folder_of(3));
  lose_the_disk();

  Job second(mirrored(), cloud.environment());
  const auto& restored = prepare(second);
  EXPECT_EQ(second.begin(), 3);
  EXPECT_TRUE(restored == saved);
  EXPECT_TRUE(contents_of(folder_of(3)) == before);
  second.train_to(5).checkpoints.on_train_end();
  EXPECT_THAT(second.steps_of(Kind::uploaded), ElementsAre(5));
}

TEST_F(Mirroring, AWorkerThatIsForkedAfterALateExportLeavesItsUploadAlone) {
  Job job(mirrored(), cloud.environment());
  job.run_to(1);
  job.checkpoints.export_weights();
  job.checkpoints.wait();
  const auto worker = fork();
  if (worker == 0) {
    alarm(60);
    _exit(fails([&] { job.checkpoints.wait(); }, ErrorCode::invalid_use, {"fork"}) ? 0 : 1);
  }
  int status = -1;
  waitpid(worker, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(Mirroring, AFailureAtAnyRequestLeavesWholeCheckpointsAndIsMadeUpFor) {
  for (int last_request = 1, requests = 0; requests != -1; ++last_request) {
    SCOPED_TRACE(last_request);
    lose_the_disk();
    cloud.objects.clear();
    run_to(1);
    std::atomic<int> count = 0;
    cloud.before_each_request([&](auto call, const auto&) {
      if (call != "list" && call != "read" && ++count == last_request) cloud.is_down = true;
    });
    const bool has_failed = fails([&] { run_to(2, {.keep_last = 1}); }, ErrorCode::io, {});
    cloud.before_each_request({});
    requests = cloud.is_down.exchange(false) ? count.load() : -1;
    EXPECT_TRUE(requests != -1 || !has_failed);

    Job elsewhere(mirrored({.dir = root / "elsewhere"}), cloud.environment());
    EXPECT_GE(elsewhere.checkpoints.restore().step, has_failed ? 1 : 2);
    EXPECT_THAT(elsewhere.steps_of(Kind::fell_back), IsEmpty());
    fs::remove_all(root / "elsewhere");
    run_to(3, {.keep_last = 1});
    EXPECT_THAT(cloud.folders(), ElementsAre("step-00000003"));
  }
}

TEST_F(Mirroring, AbandonedPartsAreCleared) {
  Job job(mirrored(), cloud.environment());
  job.model.add("large", {5'000'000});
  job.begin();
  cloud.before_each_request(
      [&](auto call, const auto&) { cloud.is_down = cloud.is_down || call == "finish_upload"; });
  end_unmirrored(job.train_to(1), "does not answer");
  EXPECT_THAT(job.log(), HasSubstr("upload failed step 1"));
  EXPECT_EQ(cloud.uploads.size(), 1);
  cloud.before_each_request({});
  cloud.is_down = false;
  lose_the_disk();
  run_to(1);  // Another run, which finds the name taken.
  EXPECT_THAT(cloud.uploads, IsEmpty());
  EXPECT_THAT(cloud.folders(), ElementsAre(StartsWith("step-00000001.")));
  lose_the_disk();
  EXPECT_EQ(start()->step, 1);
  EXPECT_TRUE(fs::exists(folder_of(1)));
}

TEST_F(Mirroring, ASlowBucketStallsNothingAndItsBacklogSkipsOnlyWhatRetentionDrops) {
  cloud.is_slow = true;
  const auto job = start({.every_steps = 1, .keep_last = 1, .keep_every_steps = 4});
  job->train_to(1);
  until_an_upload_waits();
  EXPECT_THAT(job->train_to(10).kept(), ElementsAre(1, 4, 8, 10));
  cloud.is_slow = false;
  job->checkpoints.on_train_end();
  EXPECT_THAT(job->steps_of(Kind::uploaded), ElementsAre(1, 10, 8, 4));
  EXPECT_THAT(cloud.folders(), ElementsAre("step-00000004", "step-00000008", "step-00000010"));
  EXPECT_THAT(job->kept(), ElementsAre(4, 8, 10));
}

TEST_F(Mirroring, AnAbsentBucketCostsNoLocalCheckpointAndLosesNoRemoteOne) {
  run_to(1);
  const auto job = start({.every_steps = 1, .keep_last = 1});
  cloud.is_down = true;
  end_unmirrored(job->train_to(4), "the bucket does not answer");
  EXPECT_THAT(job->committed(), ElementsAre(2, 3, 4));
  EXPECT_THAT(cloud.committed(), ElementsAre("step-00000001"));
  EXPECT_ERROR(start(), io, "does not answer");
  lose_the_disk();
  EXPECT_ERROR(start(), io, "does not answer");
}

TEST_F(Mirroring, AStopWaitsForTheUploadAndSaysIfItDidNotFinish) {
  EXPECT_TRUE(start({.stop_after_seconds = 1e-9})->update().stop);
  const auto job = start({.stop_after_seconds = 1e-9});
  EXPECT_TRUE(job->update().stop);
  EXPECT_THAT(cloud.committed(), ElementsAre("step-00000001", "step-00000002"));
  job->checkpoints.on_train_end();

  cloud.is_slow = true;
  const auto slow = start({.stop_after_seconds = 1e-9, .timeout_seconds = 0.2});
  EXPECT_TRUE(slow->update().stop);
  EXPECT_THAT(slow->log(), HasSubstr("did not finish within 0.2 s"));
  end_unmirrored(*slow, "timeout_seconds");
  EXPECT_THAT(slow->kept(), ElementsAre(1, 2, 3));
  EXPECT_EQ(cloud.committed().size(), 2);
}

TEST_F(Mirroring, TheNewerSideWins) {
  run_to(2);
  fs::copy(dir, root / "old", fs::copy_options::recursive);
  run_to(4);
  EXPECT_EQ(start({.dir = root / "old"})->step, 4);
  Job({.dir = dir}).run_to(6);
  EXPECT_THAT(run_to(6), Not(HasSubstr("downloaded")));
  EXPECT_EQ(cloud.committed().back(), "step-00000006");
}

TEST_F(Mirroring, ADamagedRemoteCheckpointFallsBackAndIsOutranked) {
  for (const auto* file : {"model.safetensors", "manifest.json", "optimizer.safetensors"}) {
    SCOPED_TRACE(file);
    cloud.objects.clear();
    lose_the_disk();
    run_to(6, {.every_steps = 2});
    const auto key = std::string("step-00000006/") + file;
    key.ends_with("optimizer.safetensors") ? void(cloud.objects.erase(key)) : damage(key);
    lose_the_disk();
    EXPECT_THAT(run_to(5), ::testing::AllOf(HasSubstr("fell back"), HasSubstr("restored step 4")));
    lose_the_disk();
    EXPECT_THAT(run_to(6), HasSubstr("restored step 5"));
    lose_the_disk();
    EXPECT_EQ(start()->weight(), 6);
  }
}

TEST_F(Mirroring, ABucketWithOnlyDamagedCheckpointsIsNoFreshStart) {
  run_to(2);
  damage("step-00000002/model.safetensors");
  lose_the_disk();
  EXPECT_ERROR(start(), none_usable, "s3://bucket/run/step-00000002/model.safetensors");
  EXPECT_THAT(names_in(dir), ElementsAre(".stepkeep-journal.json", ".stepkeep-lock"));
}

TEST_F(Mirroring, ADamagedLocalCheckpointIsReplacedByItsCopy) {
  for (const auto* file : {"model.safetensors", "manifest.json"}) {
    run_to(4, {.every_steps = 2});
    flip_a_bit(folder_of(4) / file);
    const auto job = start();
    EXPECT_EQ(job->weight(), 4) << file;
    EXPECT_THAT(job->kept(), ElementsAre(2, 4));
  }
}

TEST_F(Mirroring, ARollbackMadeWhileTheBucketWasDownHolds) {
  run_to(7, {.every_steps = 1});
  {
    const auto job = start();
    cloud.is_down = true;
    job->checkpoints.rollback(5);
  }
  cloud.is_down = false;
  EXPECT_THAT(run_to(5), HasSubstr("restored step 5"));
  lose_the_disk();
  EXPECT_THAT(run_to(6, {.keep_last = 1}), HasSubstr("restored step 5"));
  EXPECT_THAT(cloud.committed(),
              ElementsAre("step-00000006", StartsWith("step-00000006."), "step-00000007"));
  lose_the_disk();
  EXPECT_THAT(start()->log(), HasSubstr("from s3://bucket/run/step-00000006."));
}

TEST_F(Mirroring, ARollbackUploadsAgainWhatTheBucketHasPruned) {
  const auto job = start({.every_steps = 1, .keep_last = 1});
  job->train_to(1);
  until_the_bucket_holds({"step-00000001"});
  job->checkpoints.wait();
  fs::copy(folder_of(1), root / "backup");
  job->train_to(2).checkpoints.wait();
  until_the_bucket_holds({"step-00000002"});
  fs::rename(root / "backup", folder_of(1));
  job->checkpoints.rollback(1);
  job->checkpoints.on_train_end();
  lose_the_disk();
  EXPECT_EQ(start()->step, 1);
}

TEST_F(Mirroring, TheSaveBeforeALoadPrunesNothingFromTheBucket) {
  const Settings settings{.every_steps = 2, .keep_last = 2};
  run_to(4, settings);
  lose_the_disk();
  const auto job = start(settings);
  job->train_to(5).checkpoints.load_weights("2");
  job->checkpoints.on_train_end();
  EXPECT_EQ(job->weight(), 2);
  EXPECT_THAT(cloud.committed(), ElementsAre("step-00000002", "step-00000004", "step-00000005"));
}

TEST_F(Mirroring, ADownloadDoesNotDisplaceTheCheckpointThatHasReplacedIt) {
  Settings settings{.dir = dir,
                    .save_final = false,
                    .keep_best = 1,
                    .best_metric = "loss",
                    .on_existing = OnExisting::replace};
  const auto save_last = [&](const Settings& own, double loss) {
    Job job(own, cloud.environment());
    job.begin();
    job.checkpoints.on_evaluation(job.step + 1, {{"loss", loss}});
    job.checkpoints.save(job.step + 1, {.tag = "last"});
    job.checkpoints.on_train_end();
  };
  save_last(mirrored(settings), 1);
  save_last(settings, 2);
  settings.resume = "1";
  EXPECT_ERROR(start(settings), already_exists, "has been replaced by");
  settings.resume = "auto";
  EXPECT_THAT(start(settings)->kept(), ElementsAre(2));
}

TEST_F(Mirroring, ACheckpointThatHasLostItsChecksumsIsDamagedAndNotRemoved) {
  run_to(2, {.every_steps = 1});
  cloud.objects.erase("step-00000002/XXH128SUMS");
  lose_the_disk();
  EXPECT_THAT(run_to(3), ::testing::AllOf(HasSubstr("restored step 1"), HasSubstr("fell back")));
  EXPECT_TRUE(cloud.objects.contains("step-00000002/manifest.json"));
}

TEST_F(Mirroring, AJournalThatIsRewrittenAfterTheListingIsNoDamage) {
  run_to(2, {.every_steps = 1});
  start()->checkpoints.rollback(1);
  lose_the_disk();
  auto& journal = cloud.objects.at(".stepkeep-journal.json");
  const auto longer = std::exchange(journal, encode_journal({}));
  cloud.before_each_request([&](auto call, const auto&) {
    if (call == "read") journal = longer;
  });
  EXPECT_EQ(start()->step, 1);
}

TEST_F(Mirroring, GoingBehindTheBucketTakesARollback) {
  run_to(6, {.every_steps = 2});
  lose_the_disk();
  EXPECT_ERROR(start({.resume = "2"}), behind, "s3://bucket/run/step-00000006");
  EXPECT_ERROR(start({.dir = root / "empty", .resume = "never"}), already_exists, "resume=never");
  Job(mirrored(), cloud.environment()).checkpoints.rollback(4);
  lose_the_disk();
  EXPECT_EQ(start()->step, 4);
}

TEST_F(Mirroring, TheBestIsKeptAndFoundThoughItsMetricCameLateAndTheDiskIsNew) {
  const Settings settings{.every_steps = 1, .keep_last = 1, .keep_best = 1, .best_metric = "loss"};
  for (const double loss : {3, 1, 2, 4}) {
    lose_the_disk();
    const auto job = start(settings);
    job->update();
    job->checkpoints.on_evaluation(job->step, {{"loss", loss}});
    job->checkpoints.on_train_end();
  }
  EXPECT_THAT(cloud.committed(), ElementsAre("step-00000002", "step-00000004"));
  const auto job = start(settings);
  EXPECT_THAT(job->kept(), ElementsAre(2, 4));
  job->checkpoints.on_train_end();
  cloud.is_down = true;
  job->checkpoints.load_weights("best");
  EXPECT_EQ(job->weight(), 2);
}

TEST_F(Mirroring, AReplacedCheckpointLeavesTheBucketAfterItsSuccessorIsThere) {
  run_to(2);
  lose_the_disk();
  run_to(2, {.on_existing = OnExisting::replace, .resume = "never"});
  EXPECT_THAT(cloud.folders(), ElementsAre(StartsWith("step-00000002.")));
}

TEST_F(Mirroring, ADamagedCopyDoesNotCostTheGoodLocalCheckpoint) {
  run_to(2);
  damage("step-00000002/manifest.json");
  EXPECT_THAT(start()->kept(), ElementsAre(2));
  lose_the_disk();
  EXPECT_EQ(start()->step, 2);
}

TEST_F(Mirroring, TheJournalOfAnEmptiedPrefixCountsForNothing) {
  run_to(3, {.every_steps = 1});
  start()->checkpoints.rollback(1);
  std::erase_if(cloud.objects, [](const auto& object) { return object.first.starts_with("step"); });
  lose_the_disk();
  Job({.dir = dir}).run_to(3);
  EXPECT_EQ(start()->step, 3);
  lose_the_disk();
  EXPECT_EQ(start()->step, 3);
}

TEST_F(Mirroring, TheJournalOfAnEmptiedRunFolderAbandonsNothingOfAnotherRun) {
  Job({.dir = dir, .every_steps = 1}).run_to(3).checkpoints.rollback(1);
  for (const auto* name : {"step-00000001", "set-aside"}) fs::remove_all(dir / name);
  run_to(5, {.dir = root / "elsewhere"});
  EXPECT_EQ(start()->step, 5);
  lose_the_disk();
  EXPECT_EQ(start()->step, 5);
}

TEST_F(Mirroring, OneRetryIsEnoughAlsoUnderASpareNameAndWithoutTheRightToPrune) {
  run_to(2, {.every_steps = 1});
  const auto job = start({.every_steps = 1});
  job->step = job->checkpoints.rollback(1).step;
  std::atomic<bool> has_failed = false;
  cloud.before_each_request([&](auto call, const std::string& key) {
    if (call != "write" || !key.ends_with("XXH128SUMS") || has_failed.exchange(true)) return;
    throw Error(ErrorCode::io, "lost");
  });
  job->update();
  while (cloud.committed().size() < 3) std::this_thread::yield();  // With no later save or end.
  job->checkpoints.on_train_end();
  EXPECT_THAT(job->steps_of(Kind::uploaded), ElementsAre(2));

  cloud.before_each_request([](auto call, const auto&) {
    if (call == "remove") throw Error(ErrorCode::io, "access denied");
  });
  EXPECT_THAT(run_to(4, {.every_steps = 1, .keep_last = 1}), HasSubstr("could not be tidied"));
  EXPECT_EQ(cloud.committed().back(), "step-00000004");
}

TEST_F(Mirroring, AnUnhealthySaveReplacesNoHealthyCopy) {
  const auto save_tagged = [&](float weight) {
    const auto job = start({.on_existing = OnExisting::replace, .on_nan = OnNan::flag});
    job->update();
    job->weight() = weight;
    job->checkpoints.save(job->step, {.tag = "favourite"});
    job->weight() = 0;
    job->train_to(job->step + 1).checkpoints.on_train_end();
    lose_the_disk();
  };
  save_tagged(1);
  save_tagged(not_a_number);
  EXPECT_THAT(cloud.committed(), ::testing::Contains("favourite"));
}

TEST_F(Mirroring, AnInterruptEndsTheWaitForUploads) {
  cloud.is_slow = true;
  const auto job = start();
  job->checkpoints.set_interrupt([&] {
    if (cloud.waiting > 0) throw Error(ErrorCode::callback_failed, "Ctrl-C");
  });
  EXPECT_ERROR(job->train_to(1).checkpoints.on_train_end(), callback_failed, "Ctrl-C");
  EXPECT_THAT(job->kept(), ElementsAre(1));
}

TEST_F(Mirroring, RanksShareTheUploadAndTheDownload) {
  std::vector<std::atomic<int>> sent(3);
  launch(3, [&](const Rank& rank) {
    WatchedFiles files;
    files.before = [&](auto call, const Path& path) {
      const bool is_published = path.parent_path() == folder_of(4);
      if (call == "open" && is_published && path.stem() != "manifest" && path.has_extension())
        ++sent[rank.world.rank];
    };
    auto outside = cloud.environment();
    outside.disk = Disk(files);
    RankJob(rank, mirrored({.every_steps = 2}), outside).run_to(4);
  });
  EXPECT_THAT(std::vector<int>(sent.begin(), sent.end()), ::testing::UnorderedElementsAre(1, 2, 2));
  EXPECT_THAT(store->keys(), IsEmpty());
  lose_the_disk();
  launch(3, [&](const Rank& rank) {
    WatchedFiles files;
    std::atomic<int> received = 0;
    files.before = [&](auto call, const Path& path) {
      if (call == "create" && path.extension() != "" && path.stem() != "current") ++received;
    };
    auto outside = cloud.environment();
    outside.disk = Disk(files);
    RankJob job(rank, mirrored(), outside);
    EXPECT_EQ(job.begin(), 4);
    EXPECT_GE(received, 2);
    EXPECT_EQ(job.draws, 4 * (rank.world.rank + 1));
    job.checkpoints.on_train_end();
  });
}

TEST_F(Mirroring, AnUploadThatOutlastsTheTimeOutDoesNotPartTheRanks) {
  cloud.is_slow = true;
  launch(4, [&](const Rank& rank) {
    RankJob job(rank, mirrored({.every_steps = 1, .timeout_seconds = 2}), cloud.environment());
    job.begin();
    job.train_to(1);
    std::this_thread::sleep_for(std::chrono::milliseconds(2500));
    job.train_to(2);
    end_unmirrored(job, "timeout_seconds");
    EXPECT_THAT(job.committed(), ElementsAre(1, 2));
  });
}

TEST_F(Mirroring, AnAddressIsReadAsItIsTypedAndASecretInItIsNotRepeated) {
  const auto open = [&](const std::string& typed) {
    std::string address;
    const Job job({.dir = dir, .mirror = typed}, Environment{.open_bucket = [&](const auto& given) {
                    address = given;
                    return std::make_unique<MemoryBucket>(cloud);
                  }});
    return address;
  };
  EXPECT_EQ(open(" S3://bucket/My Run/ "), "s3://bucket/My Run");
  EXPECT_EQ(open("s3://bucket"), "s3://bucket");
  for (const auto* bad :
       {"s3://", "bucket/run", "gs://bucket", "s3://bucket//run", "s3://b/../c"}) {
    EXPECT_ERROR(open(bad), invalid_setting, "expected s3://bucket/prefix") << bad;
  }
  EXPECT_THAT([&] { open("s3://key:hunter2@bucket"); },
              ::testing::ThrowsMessage<Error>(Not(HasSubstr("hunter2"))));
}

}  // namespace
}  // namespace stepkeep::test
