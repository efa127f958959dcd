// One commit: who writes what, and what happens when a rank fails or disagrees.

#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

using ::testing::Contains;
using namespace std::chrono_literals;

class RanksCommit : public WithRanks {
 protected:
  /// By rank, the names of the files that it creates in one save of a model in three shards.
  std::vector<std::set<std::string>> writers_of(Settings settings) const {
    settings.max_shard_bytes = 400;
    std::vector<std::set<std::string>> created(3);
    launch(3, [&](const Rank& rank) {
      WatchedFiles files;
      std::mutex mutex;
      files.before = [&](auto call, const Path& path) {
        const std::scoped_lock guard(mutex);
        if (call == "create" && path.extension() == ".safetensors") {
          created[rank.world.rank].insert(path.filename());
        }
      };
      RankJob job(rank, settings, files.environment());
      job.model.add("running_mean", {100}, Role::buffer, 5);
      job.model.add("large", {100}, Role::parameter, 7);
      job.run_to(1).checkpoints.restore();
      EXPECT_EQ(job.model["running_mean"][0], 5);
      EXPECT_EQ(job.model["large"][0], 7);
    });
    return created;
  }
};

TEST_F(RanksCommit, ReplicatedFilesAreWrittenOnceAndSpreadButBuffersAreTheMainRanks) {
  const auto created = writers_of({.dir = dir});
  EXPECT_THAT(created[0], ElementsAre("model-00003-of-00003.safetensors"));
  EXPECT_THAT(created[1], ElementsAre("model-00002-of-00003.safetensors"));
  EXPECT_THAT(created[2], ElementsAre("model-00001-of-00003.safetensors", "optimizer.safetensors"));
}

TEST_F(RanksCommit, WithoutSpreadingTheMainRankWritesThemAll) {
  const auto created = writers_of({.dir = dir, .spread_writes = false});
  EXPECT_EQ(created[0].size(), 4);
  EXPECT_THAT(created[1], IsEmpty());
  EXPECT_THAT(created[2], IsEmpty());
}

TEST_F(RanksCommit, OneCommitFollowsTheSlowestOfFourWriters) {
  launch(4, [&](const Rank& rank) {
    WatchedFiles files;
    files.before = [&](auto call, const Path& path) {
      if (call != "sync" || path.filename() != "rng.rank-00002.json") return;
      std::this_thread::sleep_for(200ms);
      EXPECT_THAT(saved_steps(), IsEmpty());
    };
    RankJob job(rank, {.dir = dir}, files.environment());
    EXPECT_THAT(job.run_to(3).committed(), ElementsAre(3));
    EXPECT_THAT(saved_steps(), ElementsAre(3));
    job.checkpoints.verify();
  });
}

TEST_F(RanksCommit, ARankThatGoesSilentInMidSaveIsNamedAndNothingIsPublished) {
  for (const int silent : {2, 0}) {
    std::atomic<int> told = 0;
    launch(4, [&](const Rank& rank) {
      WatchedFiles files;
      files.before = [&](auto call, const Path& path) {
        if (!rank.is(silent) || call != "sync" || !path.filename().native().starts_with("rng"))
          return;
        while (told < 3) std::this_thread::sleep_for(10ms);
      };
      RankJob job(rank, {.dir = dir, .timeout_seconds = 2}, files.environment());
      job.checkpoints.save(1);
      EXPECT_ERROR(job.checkpoints.wait(), rank_failed,
                   "rank " + std::to_string(silent) + " did not");
      ++told;
    });
    EXPECT_THAT(saved_steps(), IsEmpty());
  }
}

TEST_F(RanksCommit, AFullDiskOnOneRankFailsThatSaveOnAllAndTheNextSucceeds) {
  launch(3, [&](const Rank& rank) {
    WatchedFiles files;
    std::atomic<bool> is_full = rank.is(2);
    files.before = [&](auto call, const Path&) {
      if (call == "write" && is_full) throw_errno(ENOSPC);
    };
    RankJob job(rank, {.dir = dir}, files.environment());
    job.checkpoints.save(1);
    EXPECT_ERROR(job.checkpoints.wait(), io, rank.is(2) ? "" : "rank 2: ", "No space");
    is_full = false;
    job.checkpoints.save(2);
    EXPECT_THAT(job.committed(), ElementsAre(2));
  });
  EXPECT_THAT(names_in(dir), ElementsAre(".stepkeep-journal.json", ".stepkeep-lock", "current.json",
                                         "step-00000002"));
}

TEST_F(RanksCommit, AWriterThatThrowsOnOneRankFailsTheSaveOnAll) {
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir});
    const auto engine = [&](const Path&) {
      if (rank.is(1)) throw std::runtime_error("the engine is down");
    };
    job.checkpoints.track_writer("engine", engine, Sharing::per_rank);
    EXPECT_ERROR((job.checkpoints.save(1), job.checkpoints.wait()), callback_failed, "is down");
  });
  EXPECT_THAT(names_in(dir), ElementsAre(".stepkeep-journal.json", ".stepkeep-lock"));
}

TEST_F(RanksCommit, ASlowWriterNeitherSeesNorOverwritesTheFilesOfAnotherRank) {
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir});
    job.checkpoints.track_writer("engine", [&](const Path& folder) {
      std::this_thread::sleep_for(200ms);
      EXPECT_THAT(names_in(folder), IsEmpty());
      write_file(folder / "rng.rank-00001.json", "7\n");
    });
    EXPECT_ERROR((job.checkpoints.save(1), job.checkpoints.wait()), io, "rng.rank-00001.json");
  });
  EXPECT_THAT(saved_steps(), IsEmpty());
}

TEST_F(RanksCommit, ASnapshotThatWaitsForRoomEndsWhenAWriterOutlastsTheTimeOut) {
  std::atomic<bool> has_given_up = false;
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .max_staging_bytes = 1 << 20, .timeout_seconds = 2});
    Toy expert;
    expert.add("w", {1 << 20});
    job.checkpoints.track("expert", expert, Sharing::per_rank);
    job.checkpoints.track_writer("engine", [&](const Path&) {
      while (!has_given_up) std::this_thread::sleep_for(10ms);
    });
    EXPECT_ERROR((job.checkpoints.save(1), job.checkpoints.wait()), rank_failed, "rank");
    has_given_up = true;
  });
  EXPECT_THAT(saved_steps(), IsEmpty());
}

TEST_F(RanksCommit, NanOnOneRankMarksTheCheckpoint) {
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir});
    Toy expert;
    expert.add("w", {2}, Role::parameter, rank.is(1) ? not_a_number : 0);
    job.checkpoints.track("expert", expert, Sharing::per_rank);
    EXPECT_ERROR(job.run_to(1), unhealthy, "NaN in 'w' of expert.rank-00001");
  });
  EXPECT_NE(Checkpointer({.dir = dir}).list().at(0).unhealthy, "");
}

TEST_F(RanksCommit, RanksThatFailOrLeaveAreNoticedLongBeforeTheTimeOut) {
  launch(3, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir});
    job.begin();
    job.train_to(2);
    if (rank.is(1)) {
      job.checkpoints.on_failure();
    } else {
      EXPECT_ERROR(job.checkpoints.on_train_end(), rank_failed, "rank 1 has failed");
    }
  });
}

TEST_F(RanksCommit, ARankThatNeverStartsIsNamed) {
  launch(3, [&](const Rank& rank) {
    if (rank.is(1)) return;
    RankJob job(rank, {.dir = dir, .timeout_seconds = 1});
    EXPECT_ERROR(job.begin(), rank_failed, "rank 1 did not answer within 1 s", "on_train_begin");
  });
}

TEST_F(RanksCommit, DisagreementsAreToldAtOnce) {
  launch(3, [&](const Rank& rank) {
    const bool odd = rank.is(2);
    RankJob settings(rank, {.dir = dir, .every_steps = odd ? 20 : 10});
    EXPECT_ERROR(settings.begin(), ranks_disagree, "every_steps is 10 on rank 0 and 20 on rank 2");

    RankJob contract(rank, {.dir = dir});
    contract.checkpoints.pin_contract({{"batch", odd ? 64 : 32}});
    EXPECT_ERROR(contract.begin(), ranks_disagree, "contract.batch is 32 on rank 0 and 64");

    RankJob folder(rank, {.dir = odd ? root / "local" : dir});
    EXPECT_ERROR(folder.begin(), ranks_disagree, "local is not the folder that rank 0 sees");

    RankJob job(rank, {.dir = dir, .threads = odd ? 1 : 2});
    EXPECT_ERROR(job.checkpoints.save(odd ? 6 : 5), ranks_disagree, "step is 5 on rank 0 and 6");
    EXPECT_ERROR(odd ? job.checkpoints.restore().path : job.checkpoints.save(5), ranks_disagree,
                 "the call is \"a save\" on rank 0");
    job.model.add("head", {odd ? 2 : 3});
    EXPECT_ERROR(job.checkpoints.save(5), ranks_disagree, "items.model.digest");
  });
  EXPECT_THAT(names_in(dir), ElementsAre(".stepkeep-lock"));
}

TEST_F(RanksCommit, FilesThatWentToAnotherDiskAreMissed) {
  fs::create_directories(root / "local" / "step-00000001");
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = rank.is(0) ? dir : root / "local",
                       .mode = Mode::sync,
                       .commit = CommitMode::marker});
    EXPECT_ERROR(job.checkpoints.save(1), ranks_disagree, "rank 0 does not see it");
  });
  EXPECT_THAT(saved_steps(), IsEmpty());
}

TEST_F(RanksCommit, AFolderMountedInAnotherPlaceIsTheSameFolder) {
  fs::create_directory_symlink(root, root / "mount");
  for (const Step last : {2, 4}) {
    launch(2, [&](const Rank& rank) {
      RankJob job(rank, {.dir = rank.is(0) ? dir : root / "mount" / "run"});
      EXPECT_EQ(job.begin(), last - 2);
      job.train_to(last).checkpoints.on_train_end();
    });
  }
}

TEST_F(RanksCommit, NoKeyIsLeftAfterARun) {
  launch(3, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .every_steps = 2, .every_seconds = 0.001, .keep_last = 1});
    job.run_to(20);
  });
  EXPECT_THAT(store->keys(), IsEmpty());
}

TEST_F(RanksCommit, KeysOfEarlierAttemptsDoNoHarmAndDoNotPileUp) {
  /// Loses every call after so many, as the store does for a job that is killed.
  struct Dying : KeyValueStore {
    std::shared_ptr<KeyValueStore> inner;
    std::atomic<int> changes_left;
    KeyValueStore& alive(int changes) {
      changes_left -= changes;
      if (changes_left < 0) throw std::runtime_error("killed");
      return *inner;
    }
    void set(const std::string& key, const std::string& value) override {
      alive(1).set(key, value);
    }
    std::optional<std::string> get(const std::string& key) override { return alive(0).get(key); }
    void remove(const std::string& key) override { alive(1).remove(key); }
  };
  const auto attempt = [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .every_steps = 1, .on_existing = OnExisting::replace});
    const auto first = job.begin();
    EXPECT_EQ(job.draws, first * (rank.world.rank + 1));
    job.train_to(first + 2).checkpoints.on_train_end();
  };
  for (int changes = 1; changes < 150; changes += 3) {
    const auto dying = std::make_shared<Dying>();
    dying->inner = store;
    dying->changes_left = changes;
    test::launch(dying, 3, [&](const Rank& rank) {
      try {
        attempt(rank);
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), HasSubstr("killed"));
      }
    });
    EXPECT_LT(store->keys().size(), 24);
  }
  const auto before = saved_steps().back();
  launch(3, attempt);
  EXPECT_THAT(saved_steps(), Contains(before + 2));
}

TEST_F(RanksCommit, AWorldThatCannotBeIsRefused) {
  Job job({.dir = dir});
  EXPECT_ERROR(job.checkpoints.join({.rank = 2, .size = 2, .store = store}), invalid_use, "rank 2");
  EXPECT_ERROR(job.checkpoints.join({.rank = 0, .size = 2}), invalid_use, "need a store");
  job.begin();
  EXPECT_ERROR(job.checkpoints.join({}), invalid_use, "before on_train_begin");
}

}  // namespace
}  // namespace stepkeep::test
