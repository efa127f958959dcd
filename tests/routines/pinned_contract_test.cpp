#include "routines/routine.hpp"

namespace stepkeep::test {
namespace {

struct PinnedContract : Routine {
  PinnedContract() : Routine("pinned_contract.json") {}

  static Job& pinned(Job& job, int batch = 32) {
    job.checkpoints.pin_contract({{"dataset", "corpus-v1"}, {"batch", batch}});
    return job;
  }

  Job job{settings()};
  Job next{settings()};
};

TEST_F(PinnedContract, NamesItsFoldersAndPointsAtTheNewestInJson) {
  job.run_to(200);
  EXPECT_THAT(visible(), ElementsAre("current.json", "exports", "step-00000100", "step-00000200"));
  EXPECT_EQ(read_json(dir / "current.json"), (Json{{"directory", "step-00000200"}, {"step", 200}}));
}

TEST_F(PinnedContract, RefusesToOverwrite) {
  job.run_to(100);
  EXPECT_ERROR(next.checkpoints.save(100), already_exists, "step-00000100");
  next.checkpoints.restore(100);
  EXPECT_EQ(next.weight(), 100);
}

TEST_F(PinnedContract, LoadingReturnsTheStepAndTheProcessesOwnGenerators) {
  std::uint64_t generator = 77;
  job.checkpoints.track("rng", generator);
  pinned(job).run_to(100);
  generator = 0;
  next.checkpoints.track("rng", generator);
  EXPECT_EQ(pinned(next).begin(), 100);
  EXPECT_EQ(generator, 77);
}

TEST_F(PinnedContract, LoadingDemandsTheSameContract) {
  pinned(job).run_to(100);
  EXPECT_ERROR(pinned(next, 64).begin(), contract_mismatch, "batch was 32 and is now 64");
  EXPECT_EQ(next.weight(), 0);
}

TEST_F(PinnedContract, LoadingDemandsTheRecordedSize) {
  job.run_to(100);
  const auto file = dir / "step-00000100/optimizer.safetensors";
  const auto size = fs::file_size(file);
  fs::resize_file(file, size + 1);
  EXPECT_ERROR(next.checkpoints.restore(100), checksum_mismatch, file.string(),
               std::to_string(size));
}

TEST_F(PinnedContract, LoadingDemandsExactlyTheModelsKeys) {
  job.model.add("old_bias", {2});
  job.run_to(100);
  next.model.add("new_bias", {2});
  EXPECT_ERROR(next.begin(), state_mismatch, "old_bias", "new_bias");
}

TEST_F(PinnedContract, ExportsASubModuleInBf16WithTiesOnceAndWithSizeAndChecksum) {
  job.model.add("encoder.embedding", {1000}, Role::parameter, 1.001F);
  job.model.tie("encoder.head", "encoder.embedding");
  job.begin();
  const auto folder = job.train_to(100).checkpoints.export_weights({.module = "model.encoder"});
  const auto size = fs::file_size(folder / "model.safetensors");
  EXPECT_LT(size, 2000 * sizeof(std::uint16_t));
  EXPECT_EQ(read_json(folder / "manifest.json").at("files").at("model.safetensors"), size);
  EXPECT_THAT(read_file(folder / "SHA256SUMS"),
              ::testing::ContainsRegex("[0-9a-f]{64}  model.safetensors"));

  Toy encoder;
  encoder.add("embedding", {1000});
  encoder.add("head", {1000});
  next.checkpoints.track("encoder", encoder);
  LoadOptions options{.item = "encoder", .from_item = "model"};
  EXPECT_ERROR(next.checkpoints.load_weights(folder, options), state_mismatch, "BF16");
  options.convert = true;
  next.checkpoints.load_weights(folder, options);
  EXPECT_EQ(encoder["head"].back(), 1);
}

TEST_F(PinnedContract, EachRankGetsItsOwnGeneratorsBack) {
  launch(3, [&](const Rank& rank) { RankJob(rank, settings()).run_to(100); });
  launch(3, [&](const Rank& rank) {
    RankJob resumed(rank, settings());
    EXPECT_EQ(resumed.begin(), 100);
    EXPECT_EQ(resumed.draws, 100 * (rank.world.rank + 1));
    resumed.checkpoints.on_train_end();
  });
}

TEST_F(PinnedContract, EveryRankIsRefusedAnotherWorldSizeOrAnOverwrite) {
  launch(2, [&](const Rank& rank) { RankJob(rank, settings()).run_to(100); });
  launch(3, [&](const Rank& rank) {
    RankJob other(rank, settings());
    EXPECT_ERROR(other.begin(), world_mismatch, "by 2 ranks", "has 3");
    EXPECT_EQ(other.weight(), 0);
  });
  launch(2, [&](const Rank& rank) {
    RankJob other(rank, settings());
    EXPECT_ERROR(other.checkpoints.save(100), already_exists, "step-00000100");
  });
}

}  // namespace
}  // namespace stepkeep::test
