#include "routines/routine.hpp"

namespace stepkeep::test {
namespace {

struct IdentityAndChecksums : Routine {
  IdentityAndChecksums() : Routine("identity_and_checksums.json") {
    job.checkpoints.pin_contract("experiment-7");
    next.checkpoints.pin_contract("experiment-7");
    job.weight() = 5;
  }

  fs::path save() { return job.checkpoints.save(5, {.folder = "after-warmup"}); }

  Job job{settings()};
  Job next{settings()};
};

TEST_F(IdentityAndChecksums, SavesOnlyIntoTheFolderThatTheCallerNames) {
  job.begin();
  job.train_to(5);
  EXPECT_EQ(save(), dir / "after-warmup");
  job.train_to(9).checkpoints.on_train_end();
  EXPECT_THAT(visible(), ElementsAre("after-warmup"));
}

TEST_F(IdentityAndChecksums, RefusesToOverwrite) {
  save();
  EXPECT_ERROR(job.checkpoints.save(6, {.folder = "after-warmup"}), already_exists, "after-warmup");
}

TEST_F(IdentityAndChecksums, AFailedSaveLeavesNothingBehind) {
  job.begin();
  job.checkpoints.track_writer("engine", [](const fs::path& folder) {
    write_file(folder / "half.bin", "half");
    throw std::runtime_error("out of memory");
  });
  EXPECT_ERROR(save(), callback_failed, "out of memory");
  EXPECT_THAT(names_in(dir), ElementsAre(".stepkeep-journal.json", ".stepkeep-lock"));
}

TEST_F(IdentityAndChecksums, VerifyingRefusesAnotherIdentity) {
  const auto folder = save();
  next.checkpoints.verify(folder);
  next.checkpoints.pin_contract("experiment-8");
  EXPECT_ERROR(next.checkpoints.verify(folder), contract_mismatch, "experiment-7", "experiment-8");
}

TEST_F(IdentityAndChecksums, VerifyingRefusesAWrongListOfFiles) {
  const auto folder = save();
  const auto sums = read_file(folder / "XXH128SUMS");
  write_file(folder / "XXH128SUMS", sums + std::string(32, '0') + "  surplus.bin\n");
  EXPECT_ERROR(next.checkpoints.verify(folder), file_list_mismatch, "surplus.bin");
}

TEST_F(IdentityAndChecksums, VerifyingNamesTheFileWithAWrongChecksum) {
  const auto folder = save();
  flip_a_bit(folder / "model.safetensors");
  EXPECT_ERROR(next.checkpoints.verify(folder), checksum_mismatch, "model.safetensors");
}

TEST_F(IdentityAndChecksums, LoadingVerifiesBeforeItTouchesAnything) {
  const auto folder = save();
  flip_a_bit(folder / "optimizer.safetensors");
  EXPECT_ERROR(next.checkpoints.restore(folder), checksum_mismatch, "optimizer.safetensors");
  EXPECT_EQ(next.weight(), 0);
}

TEST_F(IdentityAndChecksums, LoadingIsStrict) {
  const auto folder = save();
  next.model.part("weight").shape = {3, 2};
  EXPECT_ERROR(next.checkpoints.restore(folder), state_mismatch, "[2, 3]", "[3, 2]");
}

TEST_F(IdentityAndChecksums, LoadingReturnsTheProgressRecordFromFilesThatHoldOnlyData) {
  const Json progress = {{"shard", 3}, {"offset", 4096}};
  job.checkpoints.set_progress(progress);
  const auto folder = save();
  EXPECT_EQ(next.checkpoints.restore(folder).progress, progress);
  EXPECT_EQ(next.weight(), 5);
  EXPECT_THAT(names_in(folder), ElementsAre("SHA256SUMS", "XXH128SUMS", "manifest.json",
                                            "model.safetensors", "optimizer.safetensors"));
}

TEST_F(IdentityAndChecksums, GeneratorsOfAnotherDeviceCountAreRefusedUnlessSkipped) {
  Toy two_devices;
  Toy one_device;
  two_devices.add("cuda.0", {4}, Role::other);
  two_devices.add("cuda.1", {4}, Role::other);
  one_device.add("cuda.0", {4}, Role::other);
  job.checkpoints.track("rng", two_devices);
  next.checkpoints.track("rng", one_device);
  const auto folder = save();
  EXPECT_ERROR(next.checkpoints.restore(folder), state_mismatch, "rng", "cuda.1");
  EXPECT_EQ(next.checkpoints.restore(folder, {.skip = std::vector<std::string>{"rng"}}).step, 5);
}

}  // namespace
}  // namespace stepkeep::test
