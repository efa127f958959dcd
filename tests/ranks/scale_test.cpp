// More ranks than the main one serves itself, and saves for which no rank waits for the others.

#include <future>

#include "support/core_test.hpp"
#include "support/counted.hpp"

namespace stepkeep::test {
namespace {

using namespace std::chrono_literals;

constexpr int many = 24;  // Ranks 11 to 20 are the children of rank 1, and the rest of rank 2.

using ManyRanks = WithRanks;

void add_row(Toy& toy, const World& world, float fill) {
  toy.add("rows", {1, 2}, Role::parameter, fill);
  toy.part("rows").slice = {.whole = {world.size, 2}, .offset = {world.rank, 0}};
}

TEST_F(ManyRanks, SaveStopAndResumeAndLeaveNoKey) {
  launch(many, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .every_steps = 2});
    add_row(job.model, rank.world, static_cast<float>(rank.world.rank));
    job.run_to(5);
    EXPECT_THAT(job.committed(), ElementsAre(2, 4, 5));
  });
  launch(many, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .save_final = false});
    add_row(job.model, rank.world, -1);
    EXPECT_EQ(job.begin(), 5);
    EXPECT_EQ(job.draws, 5 * (rank.world.rank + 1));
    EXPECT_EQ(job.model["rows"][1], rank.world.rank);
    if (rank.is(many - 1)) job.checkpoints.request_save();
    while (std::ranges::count(job.events, Kind::started, &Event::kind) == 0) {
      std::this_thread::sleep_for(20ms);
      job.train_to(job.step + 1);
    }
    job.checkpoints.on_train_end();
  });
  EXPECT_EQ(saved_steps().size(), 4);
  EXPECT_THAT(store->keys(), IsEmpty());
}

TEST_F(ManyRanks, OneThatIsSilentIsNamedByAllWhereverItIsInTheTree) {
  for (const int silent : {0, 1, 15}) {
    launch(many, [&](const Rank& rank) {
      RankJob job(rank, {.dir = dir / std::to_string(silent), .timeout_seconds = 3});
      job.begin();
      if (!rank.is(silent)) {
        EXPECT_ERROR(job.checkpoints.save(1), rank_failed,
                     "rank " + std::to_string(silent) + " did not answer");
      }
      rank.synchronize();
    });
  }
}

TEST_F(ManyRanks, ALeafsFailureReachesAll) {
  launch(many, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir});
    EXPECT_ERROR(job.checkpoints.save(rank.is(17) ? 2 : 1), ranks_disagree, "2 on rank 17");
  });
}

TEST_F(ManyRanks, ALongMessagePassesThroughAStoreThatLimitsItsValues) {
  struct Limited final : KeyValueStore {
    MemoryStore inner;
    void set(const std::string& key, const std::string& value) override {
      EXPECT_LT(value.size(), 5'000'000);
      EXPECT_NO_THROW(dump_json(Json(value))) << "It is not UTF-8";
      inner.set(key, value);
    }
    std::optional<std::string> get(const std::string& key) override { return inner.get(key); }
    void remove(const std::string& key) override { inner.remove(key); }
  };
  const auto limited = std::make_shared<Limited>();
  std::string text;
  while (text.size() < 9'000'000) text += "€";
  test::launch(limited, 2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir});
    job.checkpoints.pin_contract(Json(text));
    job.run_to(1);
  });
  EXPECT_THAT(saved_steps(), ElementsAre(1));
  EXPECT_THAT(limited->inner.keys(), IsEmpty());
}

/// The tensor files of "model" that each rank opens to restore.
class SliceIndex : public WithRanks {
 protected:
  static constexpr int rows = 12;

  static std::vector<float>& add_rows(Toy& toy, int part, int parts) {
    auto& values = toy.add("rows", {rows / parts});
    toy.part("rows").slice = {.whole = {rows}, .offset = {part * rows / parts}};
    return values;
  }
  void save(int ranks, int parts) const {
    launch(ranks, [&](const Rank& rank) {
      RankJob job(rank, {.dir = dir, .every_steps = 1});
      const auto part = rank.world.rank * parts / ranks;
      auto& values = add_rows(job.model, part, parts);
      std::iota(values.begin(), values.end(), static_cast<float>(part * std::ssize(values)));
      job.run_to(2);
    });
  }
  std::vector<std::set<int>> restore(int ranks, int parts) const {
    std::vector<std::set<int>> opened(ranks);
    launch(ranks, [&](const Rank& rank) {
      WatchedFiles files;
      files.before = [&](std::string_view call, const Path& path) {
        const auto name = path.filename().string();
        if (call == "open" && name.starts_with("model.part-"))
          opened[rank.world.rank].insert(std::stoi(name.substr(11)));
      };
      RankJob job(rank, {.dir = dir, .on_world_change = OnWorldChange::reshard},
                  files.environment());
      const auto part = rank.world.rank * parts / ranks;
      const auto& values = add_rows(job.model, part, parts);
      job.checkpoints.restore(2);
      EXPECT_EQ(values.back(), (part + 1) * std::ssize(values) - 1);
      EXPECT_EQ(job.weight(), 2);
    });
    return opened;
  }
};

TEST_F(SliceIndex, SparesARankAllButItsOwnPartAndTheFirst) {
  for (const int parts : {12, 6}) {
    save(12, parts);
    const auto opened = restore(12, parts);
    for (int rank = 0; rank < 12; ++rank) EXPECT_EQ(opened[rank], (std::set{0, rank * parts / 12}));
    fs::remove_all(dir);
  }
}

TEST_F(SliceIndex, LeadsAnotherCountOfRanksToThePartsThatTheyNeed) {
  save(12, 12);
  // Each also verifies a share of the files.
  for (const auto& parts : restore(6, 6)) EXPECT_LE(parts.size(), 1 + 2 + 3);
}

TEST_F(SliceIndex, FollowsSlicesThatMoveBetweenSaves) {
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .every_steps = 1});
    add_rows(job.model, rank.world.rank, 2).assign(6, static_cast<float>(rank.world.rank));
    job.begin();
    job.train_to(2);
    job.model.part("rows").slice = {.whole = {rows}, .offset = {rank.is(0) ? 6 : 0}};
    job.train_to(3).checkpoints.on_train_end();
  });
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir});
    const auto& values = add_rows(job.model, rank.world.rank, 2);
    EXPECT_EQ(job.begin(), 3);
    EXPECT_EQ(values[0], 1 - rank.world.rank);
  });
}

/// A resume of a sliced model with frozen weights, and of an item of each rank's own.
class ResumeCost : public WithRanks {
 protected:
  struct Case {
    int replicas = 1;       ///< Of each slice.
    int saving_ranks = 1;   ///< For each one that resumes.
    bool is_local = false;  ///< Each rank is then a node.
    bool trainable_only = false;
    Verify verify = Verify::fast;
  };
  /// Per rank.
  struct Bytes {
    long read = 0;
    long sent = 0;
  };

  [[nodiscard]] Bytes resume(int ranks, const Case& way) const {
    const auto run = root / std::to_string(ranks);
    std::atomic<long> read = 0;
    std::atomic<long> sent = 0;
    std::atomic<long> calls = 0;
    const auto program = [&](Rank rank, bool resumes) {
      rank.world.store = std::make_shared<CountedStore>(store, calls, sent);
      Settings settings{.dir = run / "dir", .save_final = !way.is_local};
      settings.on_world_change = OnWorldChange::reshard;
      settings.trainable_only = way.trainable_only;
      settings.verify = way.verify;
      if (way.is_local) {
        settings.local_dir = run / std::to_string(rank.world.rank);
        settings.local_every_steps = 1;
      }
      CountedFiles files(read);
      RankJob job(rank, settings, files.environment());
      const std::int64_t size = resumes ? way.saving_ranks : 1;
      const Slice slice{.whole = {ranks * way.saving_ranks / way.replicas},
                        .offset = {rank.world.rank / way.replicas * size}};
      const auto first = static_cast<float>(slice.offset[0]);
      const auto& rows = job.model.add("rows", {size}, Role::parameter, resumes ? -1 : first);
      job.model.add("base", {size}, Role::frozen_parameter, first);
      for (const auto* name : {"rows", "base"}) job.model.part(name).slice = slice;
      EXPECT_EQ(job.begin(), resumes ? 1 : 0);
      EXPECT_EQ(rows.back(), slice.offset[0] + size - 1);
      EXPECT_THAT(job.log(), Not(HasSubstr("cannot be checked")));
      job.train_to(1).checkpoints.wait();
      if (!resumes && !way.is_local) job.checkpoints.on_train_end();
      rank.synchronize();
    };
    launch(ranks * way.saving_ranks, [&](const Rank& rank) { program(rank, false); });
    read = sent = 0;
    launch(ranks, [&](const Rank& rank) { program(rank, true); });
    fs::remove_all(run);
    return {read / ranks, sent / ranks};
  }

  /// Neither count of ranks has a second level in the tree, which would pass messages on.
  void expect_linear(const Case& way) const {
    const auto few = resume(4, way);
    const auto more = resume(8, way);
    EXPECT_LT(more.read, few.read * 11 / 10);
    // All but the main rank send, so 7 in 8 against 3 in 4.
    EXPECT_LT(more.sent, few.sent * 13 / 10);
  }
};

TEST_F(ResumeCost, IsLinearWithReplicasFingerprintsAndSha256) {
  expect_linear({.replicas = 2, .trainable_only = true, .verify = Verify::sha256});
}

TEST_F(ResumeCost, IsLinearOnAnotherCount) { expect_linear({.saving_ranks = 2}); }

TEST_F(ResumeCost, IsLinearFromALocalSave) { expect_linear({.is_local = true}); }

TEST_F(ResumeCost, AnItemWhoseCheckReadsOtherRanksSlicesGetsThem) {
  struct Curious final : Toy {
    std::vector<float> seen = std::vector<float>(4);

    RestorePlan check(const State& saved) override {
      saved.tensors.at(0).read(0, std::as_writable_bytes(std::span(seen)));
      return Toy::check(saved);
    }
  };
  for (const bool is_local : {false, true}) {
    for (const Step start : {0, 1}) {
      launch(4, [&](const Rank& rank) {
        Settings settings{.dir = dir / std::to_string(static_cast<int>(is_local))};
        if (is_local) {
          settings.local_dir = root / std::to_string(rank.world.rank);
          settings.local_every_steps = 1;
        }
        Curious item;
        item.add("rows", {1}, Role::parameter, static_cast<float>(rank.world.rank));
        item.part("rows").slice = {.whole = {4}, .offset = {rank.world.rank}};
        RankJob job(rank, settings);
        job.checkpoints.track("curious", item);
        EXPECT_EQ(job.begin(), start);
        job.train_to(1).checkpoints.wait();
        if (!is_local) job.checkpoints.on_train_end();
        if (start > 0) {
          EXPECT_THAT(item.seen, ElementsAre(0, 1, 2, 3));
        }
        rank.synchronize();
      });
    }
  }
}

using GoingAhead = WithRanks;

TEST_F(GoingAhead, APeriodicSaveDoesNotWaitForALateRank) {
  std::promise<void> has_saved;
  const auto main_has_saved = has_saved.get_future();
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .every_steps = 1, .save_final = false});
    add_row(job.model, rank.world, 1);
    job.begin();
    job.train_to(1);
    if (rank.is(1)) {
      EXPECT_EQ(main_has_saved.wait_for(60s), std::future_status::ready);
    }
    job.update();
    job.weight() = 99;
    if (rank.is(0)) has_saved.set_value();
    job.checkpoints.on_train_end();
    EXPECT_EQ(job.checkpoints.restore().step, 2);
    EXPECT_EQ(job.weight(), 2);
  });
}

TEST_F(GoingAhead, ASaveForWhichAReplicaHasLostItsTwinIsPutOff) {
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .at_steps = {1, 2}, .save_final = false});
    Toy stage;
    stage.add("shared", {1});
    job.checkpoints.track("stage", stage, Sharing::partitioned);
    job.begin();
    job.train_to(1);
    if (rank.is(0)) stage.add("new", {1});
    while (job.committed().size() < 2) {
      std::this_thread::sleep_for(20ms);
      job.train_to(job.step + 1);
    }
    EXPECT_THAT(job.steps_of(Kind::skipped), ElementsAre(2));
    job.checkpoints.on_train_end();
    EXPECT_GT(job.checkpoints.restore().step, 2);
  });
}

TEST_F(GoingAhead, ARefusalReachesEveryRankAndLaterSavesWork) {
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir, .every_steps = 1});
    job.begin();
    job.train_to(1).checkpoints.wait();
    if (rank.is(0)) write_file(folder_of(2) / "notes.txt", "mine");
    EXPECT_ERROR(job.train_to(2).checkpoints.wait(), already_exists, "in the way");
    job.train_to(4).checkpoints.on_train_end();
    EXPECT_THAT(job.committed(), ElementsAre(1, 3, 4));
  });
}

}  // namespace
}  // namespace stepkeep::test
