#include <set>

#include "routines/routine.hpp"

namespace stepkeep::test {
namespace {

struct PointerAndShards : Routine {
  PointerAndShards() : Routine("pointer_and_shards.json") {}

  Step resume_from(const std::string& which) { return Job(settings({"resume=" + which})).begin(); }

  fs::path pointer = dir / "latest_checkpoint.txt";
};

TEST_F(PointerAndShards, NamesItsFoldersAndPointsAtTheNewest) {
  Job(settings()).run_to(200);
  EXPECT_THAT(visible(),
              ElementsAre("checkpoint-00000100", "checkpoint-00000200", "latest_checkpoint.txt"));
  EXPECT_EQ(read_file(pointer), "checkpoint-00000200\n");
}

TEST_F(PointerAndShards, SkipsAnExistingFolderAndReturnsItsPath) {
  Job(settings()).run_to(100);
  Job second(settings());
  second.weight() = -1;
  EXPECT_EQ(second.checkpoints.save(100), dir / "checkpoint-00000100");
  EXPECT_THAT(second.steps_of(Event::Kind::skipped), ElementsAre(100));
  second.checkpoints.restore(100);
  EXPECT_EQ(second.weight(), 100);
}

TEST_F(PointerAndShards, ResumesFromAPathOrFromLatestInAnyLetterCase) {
  EXPECT_ERROR(resume_from("latest"), not_found, dir.string());
  Job(settings()).run_to(200);
  EXPECT_EQ(resume_from("LaTeSt"), 200);
  EXPECT_EQ(resume_from(dir / "checkpoint-00000200"), 200);
  EXPECT_EQ(resume_from(pointer), 200);
}

TEST_F(PointerAndShards, APointerHoldsANameOrAnAbsolutePathAmidWhiteSpace) {
  Job(settings()).run_to(200);
  for (const auto& folder : {fs::path("checkpoint-00000100"), dir / "checkpoint-00000100"}) {
    write_file(pointer, " \t" + folder.string() + " \r\n\n");
    EXPECT_EQ(Job(settings()).checkpoints.restore(pointer).step, 100) << folder;
  }
}

TEST_F(PointerAndShards, AMissingPointerOrAnInvalidFolderIsAnErrorThatNamesIt) {
  Job job(settings());
  EXPECT_ERROR(job.checkpoints.restore(pointer), not_found, pointer.string());
  write_file(dir / "notes/todo.txt", "");
  write_file(pointer, "notes");
  EXPECT_ERROR(job.checkpoints.restore(pointer), not_found, (dir / "notes").string());
  EXPECT_ERROR(job.checkpoints.restore(dir / "notes"), not_found, (dir / "notes").string());
}

TEST_F(PointerAndShards, SplitsTheModelIntoShardsWithAnIndex) {
  EXPECT_EQ(settings().max_shard_bytes, 2'000'000'000);
  Job job(settings({"max_shard_bytes=4kB"}));
  for (const auto* name : {"a", "b", "c"}) job.model.add(name, {600}, Role::parameter, 5);
  job.run_to(100);

  const auto folder = dir / "checkpoint-00000100";
  const auto index = read_json(folder / "model.safetensors.index.json");
  std::set<std::string> shards;
  for (const auto& entry : index.at("weight_map").as_object()) {
    shards.emplace(entry.value().as_string());
  }
  EXPECT_EQ(shards.size(), 3);
  for (const auto& shard : shards) EXPECT_LE(fs::file_size(folder / shard), 4000);

  job.model["c"].back() = 0;
  job.checkpoints.restore();
  EXPECT_EQ(job.model["c"].back(), 5);
}

TEST_F(PointerAndShards, SavesTokenizerSchedulerGeneratorsConfigAndASummary) {
  write_file(root / "tokenizer/vocab.txt", "a\nb\n");
  double rate = 0.25;
  std::map<std::string, std::uint64_t> generators{{"python", 1}, {"numpy", 2}, {"cpu", 3}};
  const auto saved_generators = generators;
  Job job(settings());
  job.checkpoints.track("scheduler", rate);
  job.checkpoints.track("rng", generators);
  job.checkpoints.track_files("tokenizer", root / "tokenizer");
  job.checkpoints.set_metadata({{"epochs", 3}, {"seed", 1}});
  job.run_to(100);

  rate = 0;
  generators.clear();
  job.optimizer["weight.moment"][0] = 0;
  const auto start = job.checkpoints.restore();
  EXPECT_EQ(rate, 0.25);
  EXPECT_EQ(generators, saved_generators);
  EXPECT_EQ(job.optimizer["weight.moment"][0], -100);
  EXPECT_EQ(start.metadata.at("epochs"), 3);
  EXPECT_EQ(read_file(start.path / "assets/tokenizer/vocab.txt"), "a\nb\n");
  const auto summary = read_json(start.path / "manifest.json");
  EXPECT_EQ(summary.at("step"), 100);
  EXPECT_EQ(summary.at("world_size"), 1);
}

TEST_F(PointerAndShards, GeneratorsOfAnAbsentDeviceAreIgnoredAndReported) {
  struct WithoutGpu : Toy {
    RestorePlan check(const State&) override {
      return {.targets = capture().tensors, .ignored = {"cuda.0"}};
    }
  };
  Toy with_gpu;
  with_gpu.add("cpu", {4}, Role::other, 1);
  with_gpu.add("cuda.0", {4}, Role::other, 2);
  Job job(settings());
  job.checkpoints.track("rng", with_gpu);
  job.run_to(100);

  WithoutGpu without_gpu;
  without_gpu.add("cpu", {4}, Role::other);
  Job resumed(settings());
  resumed.checkpoints.track("rng", without_gpu);
  EXPECT_EQ(resumed.begin(), 100);
  EXPECT_EQ(without_gpu["cpu"][0], 1);
  EXPECT_THAT(resumed.log(), HasSubstr("left out rng.cuda.0"));
}

}  // namespace
}  // namespace stepkeep::test
