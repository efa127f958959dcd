#include "format/checksums.hpp"
#include "store/undo_rollback.hpp"
#include "support/core_test.hpp"
#include "support/memory_bucket.hpp"

namespace stepkeep::test {
namespace {

using FormatVersions = InScratchFolder;

/// tests/format/version-1 must open, whole, in every later release. Never write it again.
TEST_F(FormatVersions, Version1Opens) {
  fs::copy(fs::path(STEPKEEP_TESTS_DIR) / "format/version-1", dir, fs::copy_options::recursive);
  Job job({.dir = dir});
  job.model.add("bias", {2});
  job.model.tie("tied", "weight");
  job.checkpoints.pin_contract({{"batch", 32}});
  const auto start = job.checkpoints.on_train_begin();
  EXPECT_EQ(start.step, 3);
  EXPECT_EQ(start.epoch, 1);
  EXPECT_EQ(dump_json(start.progress), R"({"shard":2})");
  EXPECT_EQ(dump_json(start.metadata), R"({"note":"version 1"})");
  EXPECT_EQ(job.model["weight"], std::vector<float>(6, 3));
  EXPECT_THAT(job.model["bias"], ElementsAre(0.5, 0.5));
  EXPECT_EQ(job.optimizer["weight.moment"], std::vector<float>(6, -3));
  EXPECT_EQ(dump_json(job.optimizer.value), R"({"lr":0.001,"best":{"$float":"inf"}})");
  EXPECT_EQ(read_file(start.path / "assets/vocabulary/words.txt"), "a b c\n");
  EXPECT_EQ(job.checkpoints.list()[0].metrics, (Metrics{{"loss", 0.25}}));
  job.checkpoints.save(4);
  job.checkpoints.wait();
  EXPECT_EQ(job.checkpoints.list().back().generation, 1);  // The journal records a rollback.
}

/// Steps 1 to 3; a rollback to 1, and its undo; a rollback to 2; and a step 3 whose weights are
/// 203.
TEST_F(FormatVersions, Version1GoesOnInAFolderAMirrorAndABucket) {
  const auto stored = fs::path(STEPKEEP_TESTS_DIR) / "format/version-1-rolled-back";
  const std::string address = "s3://bucket/run";
  const std::vector<std::tuple<Path, std::string, std::string>> places{
      {dir, "", ""},
      {dir, address, "mirror"},
      {root / "new", address, "mirror"},
      {address, "", "bucket"}};
  for (const auto& [home, mirror, prefix] : places) {
    SCOPED_TRACE(home / prefix);
    fs::remove_all(dir);
    fs::copy(stored / "folder", dir, fs::copy_options::recursive);
    Cloud cloud;
    for (const auto& [path, text] : contents_of(stored / prefix))
      cloud.objects[path.lexically_relative(stored / prefix)] = text;
    const Settings settings{.dir = home, .skip = {"optimizer"}, .mirror = mirror};
    {
      Job job(settings, cloud.environment());
      EXPECT_EQ(job.begin(), 3);
      EXPECT_EQ(job.weight(), 203);
      job.train_to(4).checkpoints.on_train_end();
      job.checkpoints.load_weights("2");
      EXPECT_EQ(job.weight(), 2);
    }
    EXPECT_EQ(Job(settings, cloud.environment()).begin(), 4);
    undo_rollback(prefix.empty() ? dir : Path(address), cloud.environment());
    Job job(settings, cloud.environment());
    EXPECT_EQ(job.begin(), 3);
    EXPECT_EQ(job.weight(), 3);
  }
}

TEST_F(FormatVersions, NewerFormatIsAnErrorAndNoReasonToFallBack) {
  Job({.dir = dir, .every_steps = 1}).run_to(2);
  const auto folder = dir / "step-00000002";
  auto manifest = read_file(folder / "manifest.json");
  auto checksums = read_file(folder / "XXH128SUMS");
  const auto digest_at = checksums.find(digest_text(Hash::xxh128, manifest));
  manifest.replace(manifest.find("stepkeep/2"), 10, "stepkeep/99");
  write_file(folder / "manifest.json", manifest);
  write_file(folder / "XXH128SUMS",
             checksums.replace(digest_at, 32, digest_text(Hash::xxh128, manifest)));
  Job job({.dir = dir});
  EXPECT_ERROR(job.begin(), newer_format, "version 99", "upgrade");
  EXPECT_ERROR(job.checkpoints.restore(), newer_format, "version 99");
  EXPECT_TRUE(fs::exists(folder));
}

}  // namespace
}  // namespace stepkeep::test
