#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "cli/command.hpp"

namespace stepkeep::test {
namespace {

using Verify = Command;

TEST_F(Verify, ChecksAWholeRunAndGoesOnPastDamage) {
  train();
  EXPECT_THAT(stepkeep({"verify", "run"}).out, HasSubstr("4 of 4 checkpoints intact"));
  flip_a_bit(folder(10) / "manifest.json");
  flip_a_bit(folder(20) / "model.safetensors");
  fs::remove(folder(30) / "optimizer.safetensors");

  const auto verdicts = json_of({"verify", "run"}, 1);
  const Words culprits{"manifest.json", "model.safetensors", "optimizer.safetensors is missing"};
  for (std::size_t i = 0; i < culprits.size(); ++i) {
    EXPECT_EQ(verdicts.at(i).at("status"), "damaged");
    EXPECT_THAT(verdicts.at(i).at("damage").as_string().c_str(), HasSubstr(culprits[i]));
  }
  EXPECT_EQ(verdicts.at(3).at("status"), "ok");
}

TEST_F(Verify, ChecksOneCheckpointWithoutFallingBack) {
  train();
  flip_a_bit(folder(40) / "model.safetensors");
  EXPECT_THAT(steps_of(json_of({"verify", "run", "30"})), ElementsAre(30));
  EXPECT_THAT(steps_of(json_of({"verify", folder(20)})), ElementsAre(20));
  EXPECT_THAT(steps_of(json_of({"verify", "run", "latest"}, 1)), ElementsAre(40));
}

TEST_F(Verify, DrawsABarOnATerminalAndErasesIt) {
  Job job({.dir = dir});
  job.model.add("large", {1 << 18});
  job.run_to(1);
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  std::array<char, 64> name{};
  ASSERT_EQ(unlockpt(terminal), 0);
  ASSERT_EQ(ptsname_r(terminal, name.data(), name.size()), 0);

  const auto outcome = stepkeep({"verify", "run", "--json"}, {}, name.data());
  EXPECT_EQ(outcome.json().at(0).at("status"), "ok");
  EXPECT_THAT(drain(terminal), AllOf(ContainsRegex("\\[#+\\.+\\] [0-9]+%"),
                                     ContainsRegex("\\[#+\\] 100% of 1.05 MB\r +\r$")));
}

TEST_F(Verify, DrawsNoBarOnAPipe) {
  train();
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  EXPECT_EQ(stepkeep({"verify", "run"}, {}, "/dev/fd/" + std::to_string(ends[1])).status, 0);
  close(ends[1]);
  EXPECT_THAT(drain(ends[0]), IsEmpty());
}

}  // namespace
}  // namespace stepkeep::test
