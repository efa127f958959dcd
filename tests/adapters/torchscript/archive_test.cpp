#include <sys/resource.h>

#include <csignal>

#include "support.hpp"

namespace stepkeep::test {
namespace {

/// While it lives, no file of this process grows beyond `bytes`.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit before_{};
};

class DeployableArchive : public WithScripts {
 protected:
  DeployableArchive() { checkpoints.track_writer("archive", torchscript::archive_writer(module)); }

  Module module = network();
  Checkpointer checkpoints = tracking(module);
};

TEST_F(DeployableArchive, HoldsTheStateOfItsStepAndIsChecksummed) {
  module.forward({torch::ones(3)});
  const auto weight = weight_of(module).detach().clone();
  const auto path = checkpoints.save(1);
  weight_of(module).detach().add_(1);
  checkpoints.wait();

  const auto loaded = torch::jit::load((path / "model.pt").string());
  EXPECT_TRUE(weight_of(loaded).equal(weight));
  EXPECT_EQ(loaded.attr("calls").toInt(), 1);
  EXPECT_THAT(read_file(path / "XXH128SUMS"), ::testing::HasSubstr("model.pt"));
}

TEST_F(DeployableArchive, KeepsItsExtraFiles) {
  checkpoints.track_writer(
      "labelled", torchscript::archive_writer(module, "labelled.pt", {{"labels.txt", "cat dog"}}));
  const auto path = checkpoints.save(1);
  checkpoints.wait();

  torch::jit::ExtraFilesMap files{{"labels.txt", ""}};
  torch::jit::load((path / "labelled.pt").string(), std::nullopt, files);
  EXPECT_EQ(files.at("labels.txt"), "cat dog");
}

TEST_F(DeployableArchive, ARestoreDoesNotLoadIt) {
  auto writing = tracking(module);
  writing.track_writer("archive",
                       [](const auto& folder) { write_file(folder / "model.pt", "no"); });
  save(std::move(writing));
  EXPECT_EQ(checkpoints.restore().step, 1);
}

TEST_F(DeployableArchive, AWriteThatFailsAnywhereIsAnErrorAndLeavesTheEarlierCheckpoint) {
  module.register_buffer("large", torch::ones(5000));
  const auto path = checkpoints.save(1);
  checkpoints.wait();
  const auto size = file_size(path / "model.pt");
  for (auto short_by = size - 1; short_by > 0; short_by = short_by * 2 / 3) {
    const FileSizeLimit limit(size - short_by);
    EXPECT_ERROR(checkpoints.save(2), io, "model.pt", "too large");
  }
  checkpoints.verify(1);
  checkpoints.save(3);
  checkpoints.wait();
  EXPECT_THAT(steps_in(checkpoints), ::testing::ElementsAre(1, 3));
}

TEST_F(DeployableArchive, ANameThatIsAPathOrIsTakenIsRefused) {
  EXPECT_ERROR(torchscript::archive_writer(module, "../model.pt"), invalid_use, "plain file name");
  checkpoints.track_writer("second", torchscript::archive_writer(layer()));
  EXPECT_ERROR(checkpoints.save(1), already_exists, "model.pt");
}

}  // namespace
}  // namespace stepkeep::test
