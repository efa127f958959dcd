// What the parsers refuse by themselves is in tests/fuzz. These cases need a run folder.

#include <sys/stat.h>

#include "reliability/forgery.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

class Hostile : public InScratchFolder {
 protected:
  fs::path checkpoint = dir / "step-00000001";

  Hostile() { Job({.dir = dir}).run_to(1); }

  void expect_refusal(ErrorCode code, const std::vector<std::string>& words) {
    Job job({.dir = dir});
    EXPECT_TRUE(fails([&] { job.checkpoints.restore(checkpoint); }, code, words));
    EXPECT_EQ(job.weight(), 0);
  }
};

TEST_F(Hostile, ListedFileOutsideTheCheckpointIsNeverOpened) {
  write_file(dir / "secret", "text");
  write_file(checkpoint / "XXH128SUMS", read_file(checkpoint / "XXH128SUMS") +
                                            digest_text(Hash::xxh128, "text") + "  ../secret\n");
  WatchedFiles files;
  files.before = [&](auto call, const Path& path) {
    EXPECT_FALSE(call == "open" && path.filename() == "secret");
  };
  EXPECT_ERROR(Job({.dir = dir}, files.environment()).checkpoints.verify(), malformed, "../secret");
}

TEST_F(Hostile, IndexThatNamesAnUnlistedShardIsRefused) {
  fs::copy_file(checkpoint / "model.safetensors", checkpoint / "unchecked.safetensors");
  forge(checkpoint, "model.safetensors.index.json",
        R"({"weight_map": {"weight": "unchecked.safetensors"}})");
  auto manifest = parse_json(read_file(checkpoint / "manifest.json"), "");
  manifest.at("items").at("model").at("tensors") = "model.safetensors.index.json";
  forge(checkpoint, "manifest.json", dump_json(manifest));
  expect_refusal(ErrorCode::file_list_mismatch, {"unchecked.safetensors"});
}

TEST_F(Hostile, BadHeaderWithAGoodChecksumChangesNothing) {
  auto bytes = read_file(checkpoint / "optimizer.safetensors");
  bytes.replace(bytes.find("[0,24]"), 6, "[8,32]");
  forge(checkpoint, "optimizer.safetensors", bytes);
  expect_refusal(ErrorCode::malformed, {"optimizer.safetensors", "leaves a hole"});
}

TEST_F(Hostile, HugeManifestIsRefusedUnread) {
  fs::resize_file(checkpoint / "manifest.json", std::uint64_t{1} << 36U);
  expect_refusal(ErrorCode::malformed, {"manifest.json", "the limit is 100000000"});
}

TEST_F(Hostile, NewerFormatIsNeitherSetAsideNorClearedAway) {
  auto manifest = parse_json(read_file(checkpoint / "manifest.json"), "");
  manifest.at("format") = "stepkeep/3";
  forge(checkpoint, "manifest.json", dump_json(manifest));
  write_file(checkpoint / ".stepkeep-unfinished", "");
  EXPECT_ERROR(Job({.dir = dir}).begin(), newer_format, "upgrade");
  EXPECT_TRUE(fs::exists(checkpoint / "model.safetensors"));
}

TEST_F(Hostile, FifoAsPointerIsReplacedAndAsJournalIsRefused) {
  fs::remove(dir / "current.json");
  ASSERT_EQ(mkfifo((dir / "current.json").c_str(), 0600), 0);
  EXPECT_EQ(Job({.dir = dir}).begin(), 1);
  EXPECT_TRUE(fs::is_regular_file(dir / "current.json"));
  fs::remove(dir / ".stepkeep-journal.json");
  ASSERT_EQ(mkfifo((dir / ".stepkeep-journal.json").c_str(), 0600), 0);
  EXPECT_ERROR(Job({.dir = dir}).begin(), malformed, "not a regular file");
}

/// Nothing in `elsewhere` may change, whatever leads to it.
class Link : public InScratchFolder, public ::testing::WithParamInterface<CommitMode> {
 protected:
  fs::path elsewhere = root / "elsewhere";
  fs::path first = dir / "step-00000001";
  Job job{{.dir = dir, .every_steps = 1, .keep_last = 2, .commit = GetParam()}};
  std::map<fs::path, std::string> before;

  Link() {
    job.begin();
    job.train_to(2).checkpoints.wait();
    fs::copy(first, elsewhere);
    before = contents_of(elsewhere);
  }
  void TearDown() override { EXPECT_EQ(contents_of(elsewhere), before); }
};

TEST_P(Link, InsideAPrunedCheckpointIsNotFollowed) {
  fs::create_directory_symlink(elsewhere, first / "results");
  EXPECT_THAT(job.train_to(3).kept(), ElementsAre(2, 3));
}

TEST_P(Link, LeftInPlaceOfAnArchivedCheckpointIsNotPruned) {
  fs::remove_all(first);
  fs::create_directory_symlink(elsewhere, first);
  EXPECT_THAT(job.train_to(4).steps_of(Kind::pruned), ElementsAre(2));
  EXPECT_TRUE(fs::is_symlink(first));
}

TEST_P(Link, LeftInPlaceOfAnArchivedCheckpointIsNotSetAside) {
  fs::remove_all(dir / "step-00000002");
  fs::create_directory_symlink(elsewhere, dir / "step-00000002");
  EXPECT_EQ(job.checkpoints.rollback(1).step, 1);
  EXPECT_TRUE(fs::is_symlink(dir / "step-00000002"));
}

TEST_P(Link, OrOtherFolderThatTookACheckpointsNameIsNotPruned) {
  fs::remove_all(first);
  write_file(first / "notes.txt", "mine");
  EXPECT_THAT(job.train_to(4).kept(), ElementsAre(3, 4));
  EXPECT_EQ(read_file(first / "notes.txt"), "mine");
}

TEST_P(Link, UnderOneOfStepkeepsOwnNamesIsNotFollowed) {
  job.checkpoints.on_train_end();
  fs::create_directory_symlink(elsewhere, dir / ".stepkeep-scratch-0123");
  fs::create_directory_symlink(elsewhere, dir / ".stepkeep-replaced-step-00000002");
  fs::create_directory_symlink(elsewhere, dir / "set-aside");
  fs::remove(dir / "current.json");
  fs::create_symlink(elsewhere / "manifest.json", dir / "current.json");
  EXPECT_EQ(job.begin(), 2);
  EXPECT_ERROR(job.checkpoints.rollback(1), already_exists, "set-aside is a link");
  job.checkpoints.on_failure();
  fs::remove(dir / ".stepkeep-lock");
  fs::create_symlink(elsewhere / "manifest.json", dir / ".stepkeep-lock");
  EXPECT_ERROR(job.begin(), io, ".stepkeep-lock");
}

INSTANTIATE_TEST_SUITE_P(, Link, ::testing::Values(CommitMode::rename, CommitMode::marker),
                         [](const auto& mode) { return mode.index == 0 ? "Rename" : "Marker"; });

}  // namespace
}  // namespace stepkeep::test
