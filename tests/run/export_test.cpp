#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

using Exporting = InScratchFolder;

TEST_F(Exporting, FinishPublishesWeightsOnlyAndTheyWarmStartAnotherRun) {
  Job({.dir = dir, .export_as = ExportType::bf16}).run_to(259);
  const auto folder = dir / "exports/step-00000259-bf16";
  EXPECT_THAT(names_in(folder), ElementsAre("SHA256SUMS", "manifest.json", "model.safetensors"));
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

TEST_F(Exporting, HalfPrecisionOverflowIsReportedAndAMaskIsNot) {
  Job job({.dir = dir, .export_as = ExportType::f16});
  job.model.add("mask", {1}, Role::buffer, -infinity);
  job.model.add("large", {1}, Role::parameter, 70000);
  job.run_to(1);
  EXPECT_EQ(job.checkpoints.list()[0].unhealthy, "");
  EXPECT_THAT(job.log(), HasSubstr("overflow to infinity in model.large\n"));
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
    fs::remove(folder / "SHA256SUMS");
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
    if (call != "create" || path.filename() != "SHA256SUMS") return;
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
    EXPECT_THAT(names_in(folder), ElementsAre("SHA256SUMS", "manifest.json", "model.safetensors"));
  }
}

}  // namespace
}  // namespace stepkeep::test
