// Restores and readers verify by the digests of chunks, and the whole file's has the last word.

#include "stepkeep/reader.hpp"

#include "reliability/forgery.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

constexpr std::size_t chunk_bytes = 128 << 10;
constexpr int elements = 100'000;  // Three chunks and a bit.

std::vector<float> ramp(std::int64_t count, float from) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), from);
  return values;
}

void flip_at(const fs::path& file, std::size_t place) {
  auto text = read_file(file);
  text.at(place) = static_cast<char>(text.at(place) ^ 1);
  write_file(file, text);
}

struct LargeJob : Job {
  explicit LargeJob(Settings settings) : Job(std::move(settings)) {
    for (const auto* name : {"first", "second", "third"}) model.add(name, {elements});
  }
  void save(Step at) {
    for (const auto* name : {"first", "second", "third"})
      model[name] = ramp(elements, static_cast<float>(at + *name));
    checkpoints.save(at);
    checkpoints.wait();
  }
  [[nodiscard]] bool holds(Step at) {
    return std::ranges::all_of(std::array{"first", "second", "third"}, [&](const char* name) {
      return model[name] == ramp(elements, static_cast<float>(at + *name));
    });
  }
};

class ChunkDigests : public WithRanks {
 protected:
  const fs::path tensors = folder_of(2) / "model.safetensors";
  const fs::path digests = folder_of(2) / "model.safetensors.xxh3";

  void save_two(Settings settings = {}) const {
    settings.dir = dir;
    LargeJob job(settings);
    job.save(1);
    job.save(2);
  }
  /// The step that a restore takes, once it has been seen to bring that step's values.
  [[nodiscard]] Step restored(Verify method = Verify::fast) const {
    LargeJob job({.dir = dir, .verify = method});
    const auto step = job.checkpoints.restore().step;
    EXPECT_TRUE(job.holds(step));
    return step;
  }
};

TEST_F(ChunkDigests, AreListedBesideLargeTensorFilesWhateverTheBuffer) {
  save_two();
  const auto text = read_file(digests);
  const auto listed = read_file(folder_of(2) / "XXH128SUMS");
  EXPECT_THAT(listed, HasSubstr("  model.safetensors.xxh3\n"));
  EXPECT_THAT(listed, Not(HasSubstr("optimizer.safetensors.xxh3")));
  const auto whole = listed.substr(listed.find("  model.safetensors\n") - 32, 32);
  // Each line is what `xxhsum -H2` prints for a chunk.
  EXPECT_TRUE(text.starts_with("xxh3-128 131072 " + whole + "\n"));
  EXPECT_TRUE(text.ends_with("\nb64360ecedaae8f6dda60fdb31066454\n")) << text;

  fs::remove_all(dir);
  save_two({.max_staging_bytes = 1'000'000});
  EXPECT_EQ(read_file(digests), text);
}

TEST_F(ChunkDigests, DamageToAnyChunkIsFoundBeforeAnythingChanges) {
  save_two();
  std::vector<std::size_t> places{0, 20, fs::file_size(tensors) - 1};
  for (auto place = chunk_bytes; place < fs::file_size(tensors); place += chunk_bytes)
    places.insert(places.end(), {place - 1, place});
  for (const auto place : places) {
    SCOPED_TRACE(place);
    flip_at(tensors, place);
    LargeJob job({.dir = dir});
    EXPECT_ERROR(job.checkpoints.restore(2), checksum_mismatch, "model.safetensors", "XXH128");
    EXPECT_ERROR(job.checkpoints.load_weights(2), checksum_mismatch, "model.safetensors");
    EXPECT_EQ(job.model["first"], std::vector<float>(elements));
    EXPECT_EQ(job.checkpoints.restore().step, 1);
    flip_at(tensors, place);
  }
}

TEST_F(ChunkDigests, DamageToThemCostsNoCheckpointAndIsReportedByVerify) {
  save_two();
  const Checkpointer checkpoints({.dir = dir});
  for (const auto place : {std::uintmax_t{3}, fs::file_size(digests) - 2}) {
    flip_at(digests, place);
    EXPECT_EQ(restored(), 2);
    EXPECT_ERROR(checkpoints.verify(2), checksum_mismatch, "model.safetensors.xxh3");
    flip_at(digests, place);
  }
  fs::remove(digests);
  EXPECT_EQ(restored(), 2);
  flip_a_bit(tensors);
  EXPECT_EQ(restored(), 1);
}

TEST_F(ChunkDigests, NeverVouchAgainstTheListedDigest) {
  save_two();
  auto listed = read_file(folder_of(2) / "XXH128SUMS");
  auto& digit = listed.at(listed.find("  model.safetensors\n") - 1);
  digit = digit == '0' ? '1' : '0';
  write_file(folder_of(2) / "XXH128SUMS", listed);
  EXPECT_EQ(restored(), 1);
}

TEST_F(ChunkDigests, AreNotConsultedUnderSha256) {
  save_two({.verify = Verify::sha256});
  // Step 1's file and digests, under step 2's digest.
  const auto first_line = read_file(digests).substr(0, 49);
  write_file(digests, first_line + read_file(folder_of(1) / digests.filename()).substr(49));
  write_file(tensors, read_file(folder_of(1) / tensors.filename()));
  EXPECT_EQ(restored(Verify::sha256), 1);
  EXPECT_EQ(LargeJob({.dir = dir}).checkpoints.restore().step, 2);
}

TEST_F(ChunkDigests, Sha256SumsCatchesWhatXxh128SumsVouchesFor) {
  save_two({.verify = Verify::sha256});
  for (const auto& file : {tensors, digests})
    forge(folder_of(2), file.filename(), read_file(folder_of(1) / file.filename()));
  EXPECT_ERROR(Checkpointer({.dir = dir}).verify(2), checksum_mismatch, "SHA256SUMS records");
  EXPECT_EQ(restored(Verify::sha256), 1);
  EXPECT_EQ(LargeJob({.dir = dir}).checkpoints.restore().step, 2);
}

TEST_F(ChunkDigests, ARunThatTurnsSha256OnGoesOnAndSaysWhatItCouldNotCheck) {
  Job({.dir = dir, .every_steps = 1}).run_to(1);
  Job job({.dir = dir, .every_steps = 1, .verify = Verify::sha256});
  job.run_to(2);
  EXPECT_THAT(job.log(), HasSubstr("saved without verify=sha256"));
  EXPECT_FALSE(fs::exists(folder_of(1) / "SHA256SUMS"));
  EXPECT_THAT(read_file(folder_of(2) / "SHA256SUMS"),
              HasSubstr(sha256(read_file(folder_of(2) / "manifest.json")) + "  manifest.json\n"));
  fs::remove(folder_of(2) / "XXH128SUMS");
  EXPECT_ERROR(Checkpointer({.dir = dir}).verify(folder_of(2)), file_list_mismatch,
               "XXH128SUMS is missing");
}

TEST_F(ChunkDigests, AReaderVerifiesWhatItReturnsAndLittleElse) {
  save_two();
  flip_a_bit(tensors);  // In "third".
  auto checkpoint = Reader(dir).open();
  const auto state = checkpoint.read("model", {.names = {{"second", "third"}}});
  const auto expected = ramp(elements, 2 + 's');
  std::mt19937 random(4);
  for (int round = 0; round < 40; ++round) {
    auto fresh = Reader(dir).open().read("model", {.names = {{"second"}}}).tensors.at(0);
    for (int piece = 0; piece < 3; ++piece) {
      const auto first = pick(random, 0, elements - 1);
      std::vector<float> values(pick(random, 1, elements - first));
      fresh.read(first * sizeof(float), std::as_writable_bytes(std::span(values)));
      ASSERT_TRUE(std::ranges::equal(values, std::span(expected).subspan(first, values.size())));
    }
  }
  std::vector<std::byte> bytes(state.tensors[1].bytes());
  EXPECT_ERROR(state.tensors[1].read(0, bytes), checksum_mismatch, "model.safetensors");
}

TEST_F(ChunkDigests, AReaderOfOneTensorNeedsNoOtherShard) {
  save_two({.max_shard_bytes = elements * sizeof(float)});
  fs::remove(folder_of(2) / "model-00002-of-00004.safetensors");
  auto checkpoint = Reader(dir).open();
  EXPECT_EQ(checkpoint.read("model", {.names = {{"third"}}}).tensors.size(), 1);
  EXPECT_ERROR(checkpoint.read("model"), file_list_mismatch, "model-00002");
}

TEST_F(ChunkDigests, AnExportHasNone) {
  LargeJob job({.dir = dir});
  job.save(1);
  EXPECT_THAT(names_in(job.checkpoints.export_weights({})),
              ElementsAre("SHA256SUMS", "XXH128SUMS", "manifest.json", "model.safetensors"));
}

}  // namespace
}  // namespace stepkeep::test
