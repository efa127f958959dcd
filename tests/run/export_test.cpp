#include <bit>
#include <cmath>
#include <numeric>

#include "stepkeep/reader.hpp"
#include "support/core_test.hpp"
#include "support/memory_bucket.hpp"

namespace stepkeep::test {
namespace {

using Exporting = InScratchFolder;

TEST_F(Exporting, FinishPublishesWeightsOnlyAndTheyWarmStartAnotherRun) {
  Job({.dir = dir, .export_as = ExportType::bf16}).run_to(259);
  const auto folder = dir / "exports/step-00000259-bf16";
  EXPECT_THAT(names_in(folder),
              ElementsAre("SHA256SUMS", "XXH128SUMS", "manifest.json", "model.safetensors"));
  Job job({.dir = root / "next"});
  EXPECT_ERROR(job.checkpoints.load_weights(folder), state_mismatch, "BF16 [2, 3]", "F32 [2, 3]");
  job.checkpoints.load_weights(folder, {.convert = true});
  EXPECT_EQ(job.begin(), 0);
  EXPECT_EQ(job.weight(), 260) << "259 lies between 258 and 260, and ties go to the even one";
}

TEST_F(Exporting, SubModuleLosesItsPrefixAndKeepsItsTies) {
  Job job({.dir = dir});
  job.model.add("encoder.embedding", {1000}, Role::parameter, 0.5);
  job.model.tie("encoder.head", "encoder.embedding");
  const auto folder =
      job.checkpoints.export_weights({.module = "model.encoder", .dtype = ExportType::f16});
  EXPECT_LT(fs::file_size(folder / "model.safetensors"), 2500);
  Toy encoder;
  encoder.add("embedding", {1000});
  encoder.add("head", {1000});
  job.checkpoints.track("encoder", encoder);
  job.checkpoints.load_weights(folder, {.item = "encoder", .from_item = "model", .convert = true});
  EXPECT_EQ(encoder["head"], job.model["encoder.head"]);
  EXPECT_ERROR(job.checkpoints.export_weights({.module = "model.enc"}), invalid_use, "'model.enc'");
}

/// The values of an F32 tensor of an export's model.
std::vector<float> floats_in(const fs::path& folder, const std::string& name) {
  const auto tensor = Reader(folder).open().read("model", {.names = {{name}}}).tensors.at(0);
  EXPECT_EQ(tensor.dtype, DType::f32) << name;
  std::vector<float> values(tensor.bytes() / sizeof(float));
  tensor.read(0, std::as_writable_bytes(std::span(values)));
  return values;
}

void track_texts(Job& job, std::map<std::string, std::string> files) {
  job.checkpoints.track_writer("texts", [files = std::move(files)](const fs::path& folder) {
    for (const auto& [name, text] : files) write_file(folder / name, text);
  });
}

TEST_F(Exporting, ATensorThatWouldOverflowKeepsItsDtypeAndAMaskDoesNot) {
  constexpr float lowest = std::numeric_limits<float>::lowest();
  Job job({.dir = dir, .export_as = ExportType::f16});
  job.model.add("mask", {1}, Role::buffer, -infinity);
  job.model.add("large", {1}, Role::parameter, 70000);
  job.model.add("lowest", {1}, Role::buffer, lowest);
  job.run_to(1);
  EXPECT_THAT(floats_in(dir / "exports/step-00000001-f16", "large"), ElementsAre(70000));
  EXPECT_THAT(job.log(), HasSubstr("infinite: model.large, model.lowest\n"));
  EXPECT_THAT(floats_in(job.checkpoints.export_weights({.dtype = ExportType::bf16}), "lowest"),
              ElementsAre(lowest));
}

TEST_F(Exporting, DivergedWeightsAreRefusedWhateverOnNanSays) {
  Job job({.dir = dir, .on_nan = OnNan::ignore});
  job.begin();
  for (const float value : {std::nanf(""), infinity}) {
    job.weight() = value;
    EXPECT_ERROR(job.checkpoints.export_weights(), unhealthy, "'weight'");
  }
  EXPECT_FALSE(fs::exists(dir / "exports"));
}

TEST_F(Exporting, PackedWeightsKeepTheirBits) {
  constexpr std::uint32_t bits = 0x7fc1'2345;
  Job job({.dir = dir, .export_as = ExportType::bf16});
  job.model.add("base.packed", {2}, Role::frozen_parameter)[0] = std::bit_cast<float>(bits);
  job.run_to(1);
  const auto part = job.checkpoints.export_weights({.module = "model.base"});
  EXPECT_EQ(std::bit_cast<std::uint32_t>(floats_in(part, "packed")[0]), bits);
}

TEST_F(Exporting, NothingPrivateOfTheRunIsPublished) {
  Job job({.dir = dir});
  job.checkpoints.set_metadata({{"key", "SECRET"}});
  job.checkpoints.pin_contract({{"data", "/SECRET"}});
  job.checkpoints.set_progress({{"host", "SECRET"}});
  track_texts(job,
              {{"config.json", R"({"a": "\"", "text": {"_name_or_path": "SECRET", "b": NaN}})"},
               {"tokenizer_config.json", R"({"vocab_file":"/SECRET", "token": "/"})"},
               {"train.py", "SECRET"}});
  const auto folder = job.run_to(1).checkpoints.export_weights();
  for (const auto& name : names_in(folder))
    EXPECT_THAT(read_file(folder / name), Not(HasSubstr("SECRET"))) << name;
  EXPECT_EQ(read_file(folder / "tokenizer_config.json"), R"({"vocab_file":null, "token": "/"})");
}

TEST_F(Exporting, APlanRearrangesLargeTensorsAndLoadingUndoesIt) {
  constexpr int rows = 1100;  // A half has more than one block that is read at once.
  Job job({.dir = dir});
  auto& fused = job.model.add("fused", {2, rows, 1000});
  std::iota(fused.begin(), fused.end(), 0.F);
  const auto before = fused;
  track_texts(job, {{"export.plan.json", R"({
    "renamed": {"kernel": "weight"}, "shapes": {"fused": [2, 1100, 1000]},
    "made": [{"name": "half.{}", "count": 2, "step": 1100000, "shape": [1000, 1100], "blocks": [
      {"from": "fused", "sizes": [1000, 1100], "from_offset": 0, "from_strides": [1, 1000],
       "offset": 0, "strides": [1100, 1]}]}]})"}});
  const auto folder = job.checkpoints.export_weights();
  EXPECT_EQ(floats_in(folder, "kernel").size(), 6);
  EXPECT_EQ(floats_in(folder, "half.1")[999 * rows + 7], before[(rows + 7) * 1000 + 999]);
  std::ranges::fill(fused, 0);
  job.checkpoints.load_weights(folder);
  EXPECT_TRUE(fused == before);
}

TEST_F(Exporting, APlanThatReadsOutsideATensorOrRefusesPublishesNothing) {
  Job forged({.dir = dir});
  track_texts(forged, {{"export.plan.json", R"({"shapes": {"weight": [2, 3]}, "made": [
    {"name": "a", "shape": [6], "blocks": [{"from": "weight", "sizes": [6], "from_offset": 1,
     "from_strides": [1], "offset": 0, "strides": [1]}]}]})"}});
  EXPECT_ERROR(forged.checkpoints.export_weights(), malformed, "inside its tensors");
  Job refusing({.dir = dir});
  track_texts(refusing, {{"export.plan.json", R"({"refusal": "it is quantized"})"}});
  EXPECT_ERROR(refusing.checkpoints.export_weights(), unsupported, "it is quantized");
  EXPECT_THAT(names_in(dir / "exports"), IsEmpty());
}

class ShardedExport : public WithRanks {
 protected:
  static float& add_shard(RankJob& job, float value) {
    auto& shard = job.model.add("sharded", {1}, Role::parameter, value);
    job.model.part("sharded").slice = {{2}, {job.rank.world.rank}};
    return shard[0];
  }
};

TEST_F(ShardedExport, HasTheLiveWeightsAndNotThoseOfTheStepsCheckpoint) {
  launch(2, [&](const Rank& rank) {
    for (const auto& [folder, value] : {std::pair(root / "other", 7.F), std::pair(dir, 1.F)}) {
      RankJob job(rank, {.dir = folder});
      add_shard(job, value);
      job.run_to(1);
    }
    RankJob job(rank, {.dir = dir});
    auto& shard = add_shard(job, 0);
    const auto exported = [&] { return floats_in(job.checkpoints.export_weights(), "sharded"); };
    job.checkpoints.load_weights(root / "other");
    EXPECT_THAT(exported(), ElementsAre(7, 7));
    job.checkpoints.restore(root / "other");
    EXPECT_THAT(exported(), ElementsAre(7, 7));
    shard += static_cast<float>(rank.world.rank);
    EXPECT_THAT(exported(), ElementsAre(7, 8));
    if (rank.is(1)) shard = infinity;
    EXPECT_ERROR(job.checkpoints.export_weights(), unhealthy, "'sharded'");
  });
  EXPECT_THAT(names_in(dir / "exports"),
              ElementsAre("step-00000000", "step-00000001", "step-00000001.2"));
}

TEST_F(ShardedExport, WorksInABucket) {
  Cloud cloud;
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = "s3://bucket/run"}, cloud.environment());
    add_shard(job, 3);
    job.run_to(1).checkpoints.export_weights();
  });
  const auto three = std::bit_cast<std::array<char, 4>>(3.F);
  const std::string shard(three.begin(), three.end());
  EXPECT_THAT(cloud.objects.at("exports/step-00000001/model.safetensors"),
              HasSubstr(shard + shard));
  for (const auto& [key, bytes] : cloud.objects) EXPECT_THAT(key, Not(HasSubstr("scratch")));
}

TEST_F(Exporting, OtherWeightsNeverOverwriteAnExport) {
  Job job({.dir = dir});
  const auto first = job.checkpoints.export_weights();
  EXPECT_EQ(job.checkpoints.export_weights(), first);
  job.weight() = 1;
  EXPECT_EQ(job.checkpoints.export_weights(), first.string() + ".2");
}

TEST_F(Exporting, WarmStartFromABareFileAnIndexOrTheirFolder) {
  for (const bool sharded : {false, true}) {
    Job source(
        {.dir = root / std::to_string(sharded ? 1 : 0), .max_shard_bytes = sharded ? 1 : 99});
    source.model.add("bias", {2}, Role::parameter, 4);
    const auto folder = source.run_to(1).checkpoints.list()[0].path;
    fs::remove(folder / "manifest.json");
    fs::remove(folder / "XXH128SUMS");
    const auto file = folder / (sharded ? "model.safetensors.index.json" : "model.safetensors");
    for (const auto& path : {folder, file}) {
      Job job({.dir = dir});
      job.model.add("bias", {2});
      job.checkpoints.load_weights(path);
      EXPECT_THAT(job.model["bias"], ElementsAre(4, 4)) << path;
    }
  }
}

TEST_F(Exporting, WarmStartVerifiesTheWeightsAndOnlyThem) {
  Job({.dir = dir}).run_to(3);
  const auto folder = dir / "step-00000003";
  flip_a_bit(folder / "optimizer.safetensors");
  Job job({.dir = root / "next"});
  job.checkpoints.load_weights(dir);
  EXPECT_EQ(job.weight(), 3);
  flip_a_bit(folder / "model.safetensors");
  EXPECT_ERROR(job.checkpoints.load_weights(folder / "model.safetensors"), checksum_mismatch,
               "model");
}

class ExportRace : public InScratchFolder {};

TEST_F(ExportRace, AWriterThatStartsMeanwhileCannotMakeItPublishAHole) {
  std::atomic<bool> has_removed_a_file = false;
  std::atomic<bool> export_has_ended = false;
  WatchedFiles starters_files;
  starters_files.before = [&](auto call, const Path& path) {
    if (call != "remove" || path.filename() != "model.safetensors") return;
    has_removed_a_file = true;  // The manifest, which sorts first.
    has_removed_a_file.notify_all();
    export_has_ended.wait(false);
  };
  std::jthread starter;
  WatchedFiles exporters_files;
  exporters_files.before = [&](auto call, const Path& path) {
    if (call != "create" || path.filename() != "XXH128SUMS") return;
    starter = std::jthread([&] { Job({.dir = dir}, starters_files.environment()).begin(); });
    has_removed_a_file.wait(false);
  };
  EXPECT_THROW(Job({.dir = dir}, exporters_files.environment()).checkpoints.export_weights(),
               Error);
  export_has_ended = true;
  export_has_ended.notify_all();
  starter.join();
  EXPECT_THAT(names_in(dir / "exports"), IsEmpty());
}

TEST_F(Exporting, ARunThatStartsMeanwhileLeavesAnUnfinishedExportAlone) {
  for (const auto mode : {CommitMode::rename, CommitMode::marker}) {
    fs::remove_all(dir);
    WatchedFiles files;
    files.before = [&](std::string_view call, const fs::path& path) {
      if (call == "create" && path.filename() == "manifest.json") Job({.dir = dir}).run_to(1);
    };
    Job exporter({.dir = dir, .commit = mode}, files.environment());
    const auto folder = exporter.checkpoints.export_weights();
    exporter.checkpoints.verify(folder);
    EXPECT_THAT(names_in(folder),
                ElementsAre("SHA256SUMS", "XXH128SUMS", "manifest.json", "model.safetensors"));
  }
}

TEST_F(Exporting, AnIntervalExportsFromSavesOfItsOwnAndMakesUpForALostOne) {
  const Settings settings{
      .dir = dir, .every_steps = 5, .export_as = ExportType::bf16, .export_every_steps = 2};
  Job job(settings);
  job.begin();
  EXPECT_THAT(job.train_to(8).steps_of(Kind::exported), ElementsAre(2, 4, 6, 8));
  EXPECT_THAT(job.kept(), ElementsAre(5, 6, 8));
  job.checkpoints.on_failure();
  job.checkpoints.load_weights(dir / "exports/step-00000004-bf16", {.convert = true});
  EXPECT_EQ(job.weight(), 4);

  for (const bool is_lost : {false, true}) {
    if (is_lost) fs::remove_all(dir / "exports/step-00000008-bf16");
    Job resumed(settings);
    resumed.begin();
    EXPECT_EQ(resumed.steps_of(Kind::exported).size(), is_lost ? 1 : 0);
  }
}

TEST_F(Exporting, AnIntervalHasTheFrozenWeightsAndComesAgainAfterARollback) {
  Job job({.dir = dir, .every_steps = 1, .trainable_only = true, .export_every_steps = 2});
  auto& base = job.model.add("base", {2}, Role::frozen_parameter, 7);
  job.begin();
  job.step = job.train_to(2).checkpoints.rollback(1).step;
  job.weight() = 50;
  EXPECT_THAT(job.train_to(2).steps_of(Kind::exported), ElementsAre(2, 2));
  base = {0, 0};
  job.checkpoints.load_weights(dir / "exports/step-00000002.2");
  EXPECT_EQ(job.weight(), 51);
  EXPECT_THAT(base, ElementsAre(7, 7));
}

TEST_F(Exporting, TrainingGoesOnBesideAnIntervalsExportAndItsSourceOutlastsIt) {
  WatchedFiles files;
  std::atomic<bool> is_held = true;
  files.before = [&](auto, const Path& path) {
    if (path.parent_path().filename() == "exports") is_held.wait(true);
  };
  Job job({.dir = dir, .every_steps = 1, .keep_last = 1, .export_every_steps = 4},
          files.environment());
  job.begin();
  job.train_to(7);
  is_held = false;
  is_held.notify_all();
  job.checkpoints.on_train_end();
  EXPECT_THAT(job.steps_of(Kind::exported), ElementsAre(4));
  EXPECT_THAT(job.kept(), ElementsAre(7));
}

TEST_F(Exporting, AnIntervalThatCannotBeExportedIsRefusedAtTheStart) {
  EXPECT_ERROR(Job({.dir = dir, .skip = {"model"}, .export_every_steps = 2}).begin(),
               invalid_setting, "export_every_steps");
  test::launch(std::make_shared<MemoryStore>(), 2, [&](const Rank& rank) {
    Toy expert;
    expert.add("weight", {2});
    RankJob job(rank, {.dir = dir, .export_every_steps = 2});
    job.checkpoints.track("expert", expert, Sharing::per_rank);
    EXPECT_ERROR(job.begin(), unsupported, "cannot export the item 'expert'");
  });
}

}  // namespace
}  // namespace stepkeep::test
