// Tensors that are cut into slices, saved by their owners, and cut anew.

#include <numeric>

#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

/// How many blocks there are along each axis of a three-dimensional tensor.
using Grid = std::array<int, 3>;

/// A rank's block, cut as torch.chunk does, so that the last ones may be short or empty.
/// Ranks past the grid are replicas.
struct Block {
  Slice slice;
  Shape shape;

  Block(const Shape& whole, const Grid& grid, int rank) : slice{.whole = whole} {
    for (std::size_t axis = 0; axis < whole.size(); rank /= grid.at(axis++)) {
      const auto chunk = (whole[axis] + grid.at(axis) - 1) / grid.at(axis);
      const auto begin = std::min(rank % grid.at(axis) * chunk, whole[axis]);
      slice.offset.push_back(begin);
      shape.push_back(std::min(chunk, whole[axis] - begin));
    }
  }

  /// Each element is its own index in the whole.
  [[nodiscard]] std::vector<float> values() const {
    std::vector<float> found;
    const auto& [whole, at] = slice;
    for (auto i = at[0]; i < at[0] + shape[0]; ++i) {
      for (auto j = at[1]; j < at[1] + shape[1]; ++j) {
        for (auto k = at[2]; k < at[2] + shape[2]; ++k) {
          found.push_back(static_cast<float>((i * whole[1] + j) * whole[2] + k));
        }
      }
    }
    return found;
  }

  std::vector<float>& add_to(Toy& toy) const {
    auto& added = toy.add("sliced", shape);
    toy.part("sliced").slice = slice;
    toy.tie("tied", "sliced");
    return added;
  }
};

class Slices : public WithRanks {
 protected:
  void save(const Shape& whole, const Grid& grid, int ranks, Settings settings = {}) const {
    settings.dir = dir;
    launch(ranks, [&](const Rank& rank) {
      RankJob job(rank, settings);
      const Block block(whole, grid, rank.world.rank);
      block.add_to(job.model) = block.values();
      job.run_to(1);
    });
  }

  void expect_to_load(const Shape& whole, const Grid& grid, int ranks) const {
    launch(ranks, [&](const Rank& rank) {
      RankJob job(rank, {.dir = dir, .on_world_change = OnWorldChange::reshard});
      const Block block(whole, grid, rank.world.rank);
      const auto& values = block.add_to(job.model);
      job.checkpoints.restore();
      EXPECT_EQ(values, block.values());
      EXPECT_EQ(job.weight(), 1);
    });
  }
};

/// Gives `toy` this rank's run of the whole's elements, and returns what they should be.
std::vector<float> add_run(Toy& toy, const Shape& whole, const World& world) {
  const auto elements = whole[0] * whole[1] * whole[2];
  const auto begin = elements * world.rank / world.size;
  std::vector<float> values(elements * (world.rank + 1) / world.size - begin);
  std::iota(values.begin(), values.end(), static_cast<float>(begin));
  toy.add("sliced", {std::ssize(values)});
  toy.part("sliced").slice = Slice{.whole = whole, .offset = {begin}};
  toy.tie("tied", "sliced");
  return values;
}

TEST_F(Slices, RunsOfElementsAndBlocksLoadIntoEachOther) {
  std::mt19937 random(9);
  for (int round = 0; round < 6; ++round) {
    SCOPED_TRACE(round);
    const Shape whole{pick(random, 1, 5), pick(random, 1, 4), pick(random, 1, 3)};
    save(whole, {2, 1, 2}, 4);
    for (const Step step : {2, 3}) {
      launch(pick(random, 2, 5), [&](const Rank& rank) {
        RankJob job(rank, {.dir = dir, .on_world_change = OnWorldChange::reshard});
        const auto values = add_run(job.model, whole, rank.world);
        job.checkpoints.restore();
        EXPECT_EQ(*job.model.part("sliced").values, values);
        job.checkpoints.save(step);
        job.checkpoints.wait();
      });
    }
    expect_to_load(whole, {1, 2, 2}, 4);
    fs::remove_all(dir);
  }
}

TEST_F(Slices, ReplicasThatDifferAreRefusedAtTheFirstSave) {
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir});
    job.model.add("part", {2}).assign(2, static_cast<float>(rank.world.rank));
    EXPECT_ERROR(job.checkpoints.save(1), ranks_disagree,
                 "ranks 0 and 1 have different parameters");
  });
  EXPECT_THAT(saved_steps(), ::testing::IsEmpty());
}

TEST_F(Slices, AnyGridLoadsOnAnyOther) {
  std::mt19937 random(8);
  const auto some_grid = [&] {
    return Grid{pick(random, 1, 3), pick(random, 1, 2), pick(random, 1, 2)};
  };
  const auto ranks_for = [&](const Grid& grid) {
    return grid[0] * grid[1] * grid[2] + pick(random, 0, 1);
  };
  for (int round = 0; round < 12; ++round) {
    SCOPED_TRACE(round);
    const Shape whole{pick(random, 1, 7), pick(random, 1, 5), pick(random, 1, 4)};
    const auto saved = some_grid();
    const auto loaded = some_grid();
    save(whole, saved, ranks_for(saved));
    expect_to_load(whole, loaded, ranks_for(loaded));
    fs::remove_all(dir);
  }
}

TEST_F(Slices, BlocksThatCrossTheReadBufferComeBack) {
  const Shape whole{3, 701, 1003};
  save(whole, {1, 1, 2}, 2, {.max_shard_bytes = 100});
  expect_to_load(whole, {1, 2, 1}, 2);
}

TEST_F(Slices, OnlyTheFirstReplicaOfABlockWritesIt) {
  save({4, 1, 1}, {2, 1, 1}, 4, {.skip = {"rng", "optimizer"}});
  EXPECT_THAT(names_in(folder_of(1)),
              ElementsAre("XXH128SUMS", "manifest.json", "model.part-00000.safetensors",
                          "model.part-00001.safetensors", "model.slices.json"));
}

TEST_F(Slices, AnExportIsAnOrdinaryModelWithItsTies) {
  const Shape whole{5, 2, 2};
  save(whole, {3, 1, 1}, 3, {.export_as = ExportType::f16});
  const auto file = dir / "exports" / "step-00000001-f16" / "model.safetensors";
  EXPECT_THAT(read_file(file), HasSubstr(R"("tied":"sliced")"));
  EXPECT_THAT(read_file(file), Not(HasSubstr("slices")));
  Job job({.dir = root / "other"});
  const auto& values = job.model.add("sliced", whole);
  job.model.tie("tied", "sliced");
  job.checkpoints.load_weights(file, {.convert = true});
  EXPECT_EQ(values, Block(whole, {1, 1, 1}, 0).values());

  Job sliced({.dir = root / "other"});
  const Block block(whole, {2, 2, 1}, 3);
  const auto& part = block.add_to(sliced.model);
  sliced.checkpoints.load_weights(file, {.convert = true});
  EXPECT_EQ(part, block.values());
}

TEST_F(Slices, SlicesThatDoNotAddUpAreNeverPublished) {
  const auto refused = [&](const std::vector<Slice>& slices, const std::string& cause) {
    launch(2, [&](const Rank& rank) {
      RankJob job(rank, {.dir = dir, .mode = Mode::sync});
      job.model.add("w", {3});
      job.model.part("w").slice = slices[rank.world.rank];
      EXPECT_ERROR(job.checkpoints.save(1), invalid_use, "slices of 'w'", cause);
    });
    EXPECT_THAT(saved_steps(), IsEmpty());
  };
  refused({{{7}, {0}}, {{7}, {4}}}, "cover 6 of its 7 elements");
  refused({{{6}, {0}}, {{6}, {2}}}, "overlap");
  refused({{{6}, {0}}, {{7}, {3}}}, "both F32 [6] and F32 [7]");
}

TEST_F(Slices, ASliceOutsideItsWholeIsRefusedByName) {
  Job job({.dir = dir});
  job.model.part("weight").slice = {.whole = {4, 3}, .offset = {3, 0}};
  EXPECT_ERROR(job.checkpoints.save(1), unsupported, "'weight'", "does not lie inside [4, 3]");
}

TEST_F(Slices, MoreFilesThanAProcessMayHoldOpenAreRead) {
  const Shape whole{300, 1, 1};
  save(whole, {300, 1, 1}, 300, {.threads = 1});
  std::size_t most_open = 0;
  std::mutex mutex;
  WatchedFiles files;
  files.before = [&](auto call, const Path&) {
    const std::scoped_lock guard(mutex);
    if (call == "open") most_open = std::max(most_open, names_in("/proc/self/fd").size());
  };
  Job job({.dir = dir, .threads = 1}, files.environment());
  const Block block(whole, {1, 1, 1}, 0);
  const auto& values = block.add_to(job.model);
  job.checkpoints.load_weights("latest");
  EXPECT_EQ(values, block.values());
  EXPECT_LT(most_open, 290);
}

}  // namespace
}  // namespace stepkeep::test
