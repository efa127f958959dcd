#include <sys/stat.h>

#include <set>

#include "reliability/effort.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

/// One of each kind of file that a checkpoint can hold.
constexpr std::array checkpoint_files{"XXH128SUMS",
                                      "assets/words/words.txt",
                                      "manifest.json",
                                      "model-00001-of-00002.safetensors",
                                      "model-00002-of-00002.safetensors",
                                      "model.json",
                                      "model.safetensors.index.json",
                                      "optimizer.safetensors"};

class Damage : public InScratchFolder {
 protected:
  fs::path older = dir / "step-00000001";
  fs::path newest = dir / "step-00000002";

  Damage() {
    auto job = new_job();
    job->begin();
    for (const int step : {1, 2}) {
      write_file(root / "words.txt", "words of step " + std::to_string(step));
      job->model.value = step;
      job->model["bias"][0] = static_cast<float>(step);
      job->update();
    }
  }

  std::unique_ptr<Job> new_job() {
    auto job = std::make_unique<Job>(Settings{.dir = dir, .every_steps = 1, .max_shard_bytes = 24});
    job->model.add("bias", {3});
    if (!fs::exists(root / "words.txt")) write_file(root / "words.txt", "");
    job->checkpoints.track_files("words", root / "words.txt");
    return job;
  }

  /// Both a check and a restore name one of `culprits`, and the live state stays as it was.
  void expect_refusal(const std::vector<std::string>& culprits) {
    const auto job = new_job();
    const auto expect_named = [&](const auto& work) {
      try {
        work();
        ADD_FAILURE() << "the damage went unnoticed";
      } catch (const Error& error) {
        const std::string message = error.what();
        EXPECT_TRUE(is_damage(error.code())) << message;
        EXPECT_TRUE(std::ranges::any_of(culprits, [&](const std::string& file) {
          return message.find(file) != std::string::npos;
        })) << message;
      }
    };
    expect_named([&] { job->checkpoints.verify(newest); });
    expect_named([&] { job->checkpoints.restore(newest); });
    EXPECT_THAT(job->model["weight"], ::testing::Each(0));
    EXPECT_THAT(job->model["bias"], ::testing::Each(0));
    EXPECT_THAT(job->optimizer["weight.moment"], ::testing::Each(0));
    EXPECT_TRUE(job->model.value.is_null());
  }

  /// A new run reports the fallback, keeps the damaged folder, and passes its step again.
  void expect_fallback() {
    const auto job = new_job();
    ASSERT_EQ(job->begin(), 1);
    EXPECT_EQ(job->weight(), 1);
    EXPECT_EQ(job->steps_of(Kind::fell_back).size(), 1);
    EXPECT_THAT(names_in(dir / "set-aside"), ElementsAre(newest.filename()));
    EXPECT_THAT(job->train_to(2).kept(), ElementsAre(1, 2));
  }
};

TEST_F(Damage, EveryKindOfFileIsTried) {
  std::vector<std::string> files;
  for (const auto& [path, text] : contents_of(newest)) files.push_back(relative(path, newest));
  EXPECT_THAT(files, ::testing::UnorderedElementsAreArray(checkpoint_files));
}

TEST_F(Damage, ExtraFilesDoNoHarmAndStay) {
  const std::array extras{dir / ".DS_Store", dir / "results/manifest.json", newest / ".DS_Store",
                          newest / "results.json", newest / "assets/notes/scores.csv"};
  for (const auto& extra : extras) write_file(extra, "{}");
  const auto job = new_job();
  EXPECT_EQ(job->begin(), 2);
  EXPECT_THAT(job->train_to(3).kept(), ElementsAre(1, 2, 3));
  for (const auto& extra : extras) EXPECT_EQ(read_file(extra), "{}");
}

TEST_F(Damage, ToEveryCheckpointIsAnErrorAtEveryStart) {
  flip_a_bit(older / "manifest.json");
  flip_a_bit(newest / "model.json");
  const auto before = contents_of(older);
  for (int start = 0; start < 2; ++start) {
    EXPECT_ERROR(new_job()->begin(), none_usable, "manifest.json", "model.json");
  }
  EXPECT_EQ(contents_of(older), before);
}

TEST_F(Damage, ToBothManifestAndSumsStopsTheStartAndDeletesNothing) {
  for (const auto* file : {"manifest.json", "XXH128SUMS"}) write_file(newest / file, "");
  const auto before = contents_of(newest);
  EXPECT_ERROR(new_job()->begin(), already_exists, newest.string());
  EXPECT_EQ(contents_of(newest), before);
}

TEST_F(Damage, ToTheJournalStopsTheStartAndNamesTheWayOut) {
  new_job()->checkpoints.rollback(1);
  auto journal = read_file(dir / ".stepkeep-journal.json");
  journal[journal.find("\"from_step\": 1") + 13] = '0';
  write_file(dir / ".stepkeep-journal.json", journal);
  EXPECT_ERROR(new_job()->begin(), malformed, ".stepkeep-journal.json", "delete it");
  fs::remove(dir / ".stepkeep-journal.json");
  EXPECT_EQ(new_job()->begin(), 1);
}

TEST_F(Damage, IsNoticedWhenWeightsAreLoadedByTheirFilesName) {
  const auto shard = newest / "model-00002-of-00002.safetensors";
  const auto load = [&] { new_job()->checkpoints.load_weights(shard, {.exclude = {"weight"}}); };
  load();
  flip_a_bit(shard);
  EXPECT_ERROR(load(), checksum_mismatch, shard.string());
  flip_a_bit(newest / "manifest.json");
  EXPECT_ERROR(load(), checksum_mismatch, "manifest.json");
}

class DamagedFile : public Damage, public ::testing::WithParamInterface<const char*> {
 protected:
  fs::path file = newest / GetParam();
  std::string original = read_file(file);
};

TEST_P(DamagedFile, WithAFlippedBit) {
  const auto stride = by_effort<std::size_t>(211, 29, 1);
  int flips = 0;
  for (std::size_t bit = 0; bit < 8 * original.size() && !HasFailure(); bit += stride, ++flips) {
    SCOPED_TRACE(bit);
    auto text = original;
    text[bit / 8] = static_cast<char>(text[bit / 8] ^ 1 << bit % 8);
    write_file(file, text);
    expect_refusal({GetParam()});
  }
  std::cout << flips << " flips\n";
  expect_fallback();
}

TEST_P(DamagedFile, Truncated) {
  const auto last_line = original.rfind('\n', original.size() - 2) + 1;
  for (const auto size : {original.size() - 1, last_line, original.size() / 2, std::size_t{0}}) {
    write_file(file, original.substr(0, size));
    expect_refusal({GetParam()});
  }
  expect_fallback();
}

TEST_P(DamagedFile, Extended) {
  for (const auto& tail : {std::string("\n"), std::string(4096, '\0'), original}) {
    write_file(file, original + tail);
    expect_refusal({GetParam()});
  }
  expect_fallback();
}

TEST_P(DamagedFile, Deleted) {
  fs::remove(file);
  expect_refusal({GetParam()});
  expect_fallback();
}

TEST_P(DamagedFile, SwappedWithAnother) {
  for (const std::string name : checkpoint_files) {
    // With both of these destroyed, nothing shows that the folder is a checkpoint.
    const std::set<std::string> pair{name, GetParam()};
    if (pair.size() == 1 || pair == std::set<std::string>{"XXH128SUMS", "manifest.json"}) continue;
    const auto other = read_file(newest / name);
    write_file(file, other);
    write_file(newest / name, original);
    expect_refusal({GetParam(), name});
    write_file(newest / name, other);
  }
  expect_fallback();
}

TEST_P(DamagedFile, TakenFromAnOlderCheckpoint) {
  if (read_file(older / GetParam()) == original) GTEST_SKIP() << "it is the same at every step";
  write_file(file, read_file(older / GetParam()));
  expect_refusal({GetParam()});
  expect_fallback();
}

TEST_P(DamagedFile, ReplacedByAFifoAFolderOrALinkToADevice) {
  fs::remove(file);
  fs::create_directory(file);
  expect_refusal({GetParam()});
  fs::remove(file);
  fs::create_symlink("/dev/zero", file);
  expect_refusal({GetParam()});
  fs::remove(file);
  ASSERT_EQ(mkfifo(file.c_str(), 0600), 0);
  expect_refusal({GetParam()});
  expect_fallback();
}

INSTANTIATE_TEST_SUITE_P(, DamagedFile, ::testing::ValuesIn(checkpoint_files),
                         [](const auto& each) {
                           std::string name = each.param;
                           std::ranges::replace_if(
                               name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
                           return name;
                         });

}  // namespace
}  // namespace stepkeep::test
