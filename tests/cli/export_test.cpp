#include <cmath>

#include "cli/command.hpp"

namespace stepkeep::test {
namespace {

using Export = Command;

TEST_F(Export, CopiesOnlyTheWeightsAndOnlyOnce) {
  train();
  const auto copy = dir / "exports/step-00000020";
  const auto result = json_of({"export", "run", "best"});
  EXPECT_EQ(result.at("path"), copy.c_str());
  EXPECT_EQ(result.at("written"), true);
  EXPECT_THAT(names_in(copy),
              ElementsAre("SHA256SUMS", "XXH128SUMS", "manifest.json", "model.safetensors"));
  EXPECT_EQ(json_of({"export", folder(20)}).at("written"), false);

  Job job({.dir = root / "other"});
  job.checkpoints.load_weights(copy);
  EXPECT_EQ(job.weight(), 20);
}

TEST_F(Export, AnExportIntoTheRunFolderIsNeitherItsLatestNorItsBest) {
  train();
  const auto latest = json_of({"show", "run"}).at("path");
  const auto best = json_of({"show", "run", "best"}).at("path");
  json_of({"export", "run", "--dtype", "bf16", "--to", "run/final"});
  json_of({"export", "run", "best", "--dtype", "bf16", "--to", "run/favourite"});
  EXPECT_EQ(json_of({"show", "run"}).at("path"), latest);
  EXPECT_EQ(json_of({"show", "run", "best"}).at("path"), best);
}

TEST_F(Export, ConvertsASubModuleAndKeepsItsTies) {
  Job job({.dir = dir});
  job.model.add("encoder.embedding", {4}, Role::parameter, 1.5);
  job.model.tie("encoder.head", "encoder.embedding");
  job.run_to(1);
  json_of({"export", "run", "--module", "model.encoder", "--dtype", "BF16", "--to", "release/"});
  EXPECT_EQ(dump_json(json_of({"show", "release"}).at_pointer("/items/model/tensors")),
            R"([{"name":"embedding","dtype":"BF16","shape":[4],"bytes":8,"tied_to":null},)"
            R"({"name":"head","dtype":"BF16","shape":[4],"bytes":8,"tied_to":"embedding"}])");
}

TEST_F(Export, AnExportCanBeExportedAndComparedWithItsSource) {
  Job job({.dir = dir});
  job.weight() = 0x1p-10F;
  job.model.add("mask", {2}, Role::buffer, -INFINITY);
  job.run_to(1);
  json_of({"export", "run"});
  json_of({"export", "run/exports/step-00000001", "--dtype", "bf16"});
  const auto half = dir / "exports/step-00000001-bf16";
  EXPECT_EQ(json_of({"show", half}).at("unhealthy"), nullptr);
  EXPECT_EQ(json_of({"diff", "run", half, "--item", "model"}, 1).at("largest_difference"), 0x1p-10);
}

TEST_F(Export, TellsOfWideTensorsAndAbsentFrozenParameters) {
  Job job({.dir = dir});
  job.model.add("backbone", {2}, Role::frozen_parameter);
  job.weight() = 1e6;
  job.checkpoints.save(1);
  job.checkpoints.save(2, {.trainable_only = true});
  job.checkpoints.wait();
  const auto outcome = stepkeep({"export", "run", "1", "--dtype", "f16", "--json"});
  EXPECT_THAT(outcome.err, HasSubstr("infinite: model.weight"));
  EXPECT_EQ(outcome.json().at("warnings").as_array().size(), 1);
  EXPECT_THAT(stepkeep({"export", "run", "2"}).err, HasSubstr("without its frozen parameters"));
}

TEST_F(Export, RefusesDivergedWeightsAlsoWhereTheManifestIsSilent) {
  for (const auto& [rule, value] :
       {std::pair(OnNan::ignore, NAN), std::pair(OnNan::flag, INFINITY)}) {
    fs::remove_all(dir);
    Job job({.dir = dir, .on_nan = rule});
    job.checkpoints.save(1);
    job.weight() = value;
    job.checkpoints.save(2);
    job.checkpoints.wait();
    EXPECT_TRUE(refused(stepkeep({"export", "run", "2"}), 1, {"'weight'", "earlier checkpoint"}));
    EXPECT_EQ(stepkeep({"average", "run", "1", "2", "--to", "mean"}).status, 1);
    EXPECT_FALSE(fs::exists(dir / "exports") || fs::exists(root / "mean"));
    json_of({"export", "run", "1"});
  }
}

TEST_F(Export, VerifiesTheWeightsThatItCopies) {
  train();
  flip_a_bit(folder(40) / "model.safetensors");
  EXPECT_TRUE(refused(stepkeep({"export", "run"}), 1, {"model.safetensors", "XXH128"}));
  EXPECT_FALSE(fs::exists(dir / "exports"));
  flip_a_bit(folder(30) / "optimizer.safetensors");
  EXPECT_EQ(stepkeep({"export", "run", "30"}).status, 0);
}

TEST_F(Export, RefusesBadFlagsAndNeverOverwrites) {
  train();
  EXPECT_TRUE(refused(stepkeep({"export", "run", "--dtype", "int4"}), 2, {"int4", "bf16"}));
  EXPECT_TRUE(refused(stepkeep({"export", "run", "--module", "net"}), 2, {"model, optimizer"}));
  EXPECT_TRUE(refused(stepkeep({"export", "run", "--module", "model.x"}), 2, {"model.x"}));
  EXPECT_TRUE(refused(stepkeep({"export", "run", "--to", "typo/copy"}), 2, {"create it first"}));
  EXPECT_FALSE(fs::exists(root / "typo"));
  write_file(root / "taken/model.safetensors", "mine");
  EXPECT_TRUE(refused(stepkeep({"export", "run", "--to", "taken"}), 1, {"exists"}));
  EXPECT_EQ(read_file(root / "taken/model.safetensors"), "mine");
}

using ExportsOfARun = Command;

TEST_F(ExportsOfARun, OneInTheRunFolderIsNoPartOfItsHistory) {
  train();
  Job({.dir = root / "teacher"}).run_to(500);
  json_of({"export", "teacher", "--to", dir / "teacher"});
  EXPECT_THAT(live(), ElementsAre(10, 20, 30, 40));
  EXPECT_THAT(stepkeep({"ls", dir}).out, ContainsRegex("teacher +500 .*export"));
  json_of({"rollback", dir, "--to", "20"});

  Job job({.dir = dir, .keep_last = 1, .accept_changes = {"*"}});
  EXPECT_EQ(job.run_to(21).weight(), 21);
  job.checkpoints.load_weights("teacher");
  EXPECT_EQ(job.weight(), 500);
}

TEST_F(ExportsOfARun, VerifyAndLsFindTheirDamage) {
  train();
  json_of({"export", dir});
  const auto exported = dir / "exports/step-00000040";
  EXPECT_THAT(steps_of(json_of({"verify", dir})), ElementsAre(10, 20, 30, 40, 40));
  EXPECT_THAT(steps_of(json_of({"ls", dir / "exports"})), ElementsAre(40));
  flip_a_bit(exported / "model.safetensors");
  EXPECT_EQ(json_of({"verify", dir}, 1).at(4).at("status"), "damaged");
  flip_a_bit(exported / "manifest.json");
  const auto listed = stepkeep({"ls", dir});
  EXPECT_EQ(listed.status, 1);
  EXPECT_THAT(listed.out, ContainsRegex("exports/step-00000040 .*unreadable"));
}

TEST_F(Export, MayNotTakeTheNameOfALaterStep) {
  train();
  EXPECT_TRUE(refused(stepkeep({"export", "run", "--to", folder(50)}), 2, {"may need that name"}));
}

}  // namespace
}  // namespace stepkeep::test
