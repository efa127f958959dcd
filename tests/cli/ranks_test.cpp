// The command on a checkpoint of several ranks.

#include "cli/command.hpp"

namespace stepkeep::test {
namespace {

struct SeveralRanks : Command {
  /// Saves step 1 into `run`, with the rows 0 to 5 of "rows" cut over the ranks.
  void save_sliced(const std::string& run, int ranks) const {
    launch(std::make_shared<MemoryStore>(), ranks, [&](const Rank& rank) {
      RankJob job(rank, {.dir = root / run});
      const Step count = 6 / ranks;
      const Step first = count * rank.world.rank;
      auto& rows = job.model.add("rows", {count, 1});
      std::iota(rows.begin(), rows.end(), static_cast<float>(first));
      job.model.part("rows").slice = {.whole = {6, 1}, .offset = {first, 0}};
      job.run_to(1);
    });
  }
};

TEST_F(SeveralRanks, ShowJoinsSlicesAndListsEachRanksOwnItems) {
  save_sliced("run", 3);
  const auto shown = json_of({"show", "run"});
  EXPECT_EQ(shown.at("world_size"), 3);
  EXPECT_EQ(shown.at("items").at("rng[rank 2]").at("value"), 3);
  EXPECT_EQ(shown.at_pointer("/items/model/tensors").as_array().size(), 2);
  EXPECT_THAT(shown.at("other_files").as_object(), IsEmpty());
  EXPECT_THAT(stepkeep({"show", "run"}).out,
              AllOf(ContainsRegex("ranks +3\n"), ContainsRegex("model.rows +F32 +\\[6, 1\\]")));
}

TEST_F(SeveralRanks, DiffComparesJoinedTensorsHoweverTheyWereCut) {
  save_sliced("two", 2);
  save_sliced("three", 3);
  EXPECT_EQ(json_of({"diff", "two", "three", "--item", "model"}).at("tensors_compared"), 2);
  const auto whole = stepkeep({"diff", "two", "three"});
  EXPECT_EQ(whole.status, 1);
  EXPECT_THAT(whole.out, AllOf(HasSubstr("rng[rank 2]"), Not(HasSubstr("rng[rank 1]"))));
}

TEST_F(SeveralRanks, VerifyChecksEveryRanksFiles) {
  save_sliced("run", 3);
  EXPECT_EQ(json_of({"verify", "run"}).at(0).at("status"), "ok");
  for (const auto* file : {"rng.rank-00001.json", "model.part-00002.safetensors"}) {
    flip_a_bit(folder(1) / file);
    EXPECT_THAT(dump_json(json_of({"verify", "run"}, 1).at(0).at("damage")), HasSubstr(file));
    flip_a_bit(folder(1) / file);
  }
}

TEST_F(SeveralRanks, ExportJoinsSlicesIntoAnOrdinaryModel) {
  save_sliced("run", 3);
  json_of({"export", "run", "--to", "release"});
  EXPECT_THAT(names_in(root / "release"),
              ElementsAre("SHA256SUMS", "XXH128SUMS", "manifest.json", "model.safetensors"));
  Job job({.dir = root / "other"});
  const auto& rows = job.model.add("rows", {6, 1});
  job.checkpoints.load_weights(root / "release/model.safetensors");
  EXPECT_THAT(rows, ElementsAre(0, 1, 2, 3, 4, 5));
}

TEST_F(SeveralRanks, AModelOfSeveralPositionsIsShownButNotExported) {
  const auto program = [&](const Rank& rank) {
    Toy stage;
    stage.add("weight", {1 + rank.world.position});
    RankJob job(rank, {.dir = dir});
    job.checkpoints.track("stage", stage, Sharing::per_position);
    job.run_to(1);
  };
  launch(std::make_shared<MemoryStore>(), 4, program, 2);
  EXPECT_THAT(stepkeep({"show", "run"}).out,
              ContainsRegex("stage\\[position 1\\].weight +F32 +\\[2\\]"));
  EXPECT_TRUE(refused(stepkeep({"export", "run"}), 1, {"'stage'", "per_position"}));
  EXPECT_FALSE(fs::exists(dir / "exports"));
  EXPECT_EQ(json_of({"export", "run", "--module", "model"}).at("written"), true);
}

}  // namespace
}  // namespace stepkeep::test
