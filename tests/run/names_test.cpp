// What keywords, tags and paths mean.

#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

class Names : public InScratchFolder {
 protected:
  Names() { fs::current_path(root); }
  ~Names() override {
    std::error_code ignored;
    fs::current_path(working_folder_, ignored);
  }

  /// A file whose weights are 666.
  [[nodiscard]] fs::path other_weights() const {
    Job({.dir = root / "other"}).run_to(666);
    return root / "other/step-00000666/model.safetensors";
  }

 private:
  fs::path working_folder_ = fs::current_path();
};

TEST_F(Names, AKeywordAStepOrATagMeansTheRunsCheckpointWhateverTheWorkingFolderHolds) {
  Job job({.dir = dir, .best_metric = "loss"});
  job.begin();
  job.train_to(2).checkpoints.save(2, {.tag = "release"});
  job.checkpoints.on_evaluation(2, {{"loss", 1}});
  job.checkpoints.on_train_end();
  const auto stray = other_weights();
  for (const std::string name : {"best", "latest", "Best", "2", "release"}) {
    fs::create_directory(name);
    fs::copy(stray, name);
    job.checkpoints.load_weights("./" + name);
    EXPECT_EQ(job.weight(), 666) << name;
    job.checkpoints.load_weights(name);
    EXPECT_EQ(job.weight(), 2) << name;
  }
}

TEST_F(Names, ATagCannotSpellAnotherStep) {
  Job job({.dir = dir, .name = "it{step}"});
  EXPECT_ERROR(job.checkpoints.save(4, {.tag = "it9"}), invalid_use, "another step");
  EXPECT_ERROR(job.checkpoints.save(4, {.tag = "a", .folder = "it3"}), invalid_use, "another step");
  job.checkpoints.save(4, {.tag = "it4"});
  job.checkpoints.save(9);
  EXPECT_THAT(job.kept(), ElementsAre(4, 9));
}

TEST_F(Names, AFileIsToldByItsContents) {
  fs::copy(other_weights(), "3f9c0a1b");
  Job job({.dir = dir});
  job.checkpoints.load_weights("3f9c0a1b");
  EXPECT_EQ(job.weight(), 666);
  EXPECT_ERROR(job.checkpoints.restore("3f9c0a1b"), not_found, "only weights");

  write_file(root / "model.pt", "PK\3\4" + std::string(2'000'000, 'x'));
  write_file(root / "old.safetensors", "\x80\2}q");
  write_file(root / "core", std::string("\177ELF\0\0\0\0\0", 9));
  EXPECT_ERROR(job.checkpoints.restore("model.pt"), malformed, "torch.save");
  EXPECT_ERROR(job.checkpoints.load_weights("old.safetensors"), malformed, "pickle");
  EXPECT_ERROR(job.checkpoints.load_weights("core"), malformed, "binary file");
}

TEST_F(Names, ARenameOrExclusionThatMatchesNothingIsReported) {
  const auto file = other_weights();
  Job job({.dir = dir});
  job.model.add("head", {1});
  EXPECT_ERROR(job.checkpoints.load_weights(file, {.exclude = {"*"}}), invalid_use,
               "nothing would be loaded");
  job.checkpoints.load_weights(
      file, {.rename = {{"module.", ""}, {"w", "w"}}, .exclude = {"head", "tail.*"}});
  EXPECT_EQ(job.weight(), 666);
  ASSERT_EQ(job.events.size(), 2);
  EXPECT_THAT(job.events[0].message, HasSubstr("'module.' applies to no saved tensor"));
  EXPECT_THAT(job.events[1].message, HasSubstr("'tail.*' matches no tensor"));
}

}  // namespace
}  // namespace stepkeep::test
