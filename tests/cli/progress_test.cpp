#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "cli/command.hpp"

namespace stepkeep::test {
namespace {

struct ProgressBars : Command {
  ProgressBars() {
    Job job({.dir = dir, .every_steps = 1});
    job.model.add("large", {1 << 18}, Role::parameter, 3);
    job.model.tie("tied", "large");
    job.run_to(2);
  }

  /// What the command draws if stderr is a terminal.
  std::string drawn_by(const Words& words) {
    const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    std::array<char, 64> name{};
    EXPECT_EQ(unlockpt(terminal), 0);
    EXPECT_EQ(ptsname_r(terminal, name.data(), name.size()), 0);
    EXPECT_EQ(stepkeep(words, {}, name.data()).status, 0);
    return drain(terminal);
  }
};

TEST_F(ProgressBars, AnExportShowsBothStagesAndWritesTheSameFile) {
  EXPECT_THAT(drawn_by({"export", "run", "--dtype=bf16", "--to=watched"}),
              AllOf(ContainsRegex("verifying step 2 \\[#+\\] 100% of 1.05 MB"),
                    ContainsRegex("writing \\[#+\\] 100% of 524 kB\r +\r$")));
  EXPECT_THAT(stepkeep({"export", "run", "--dtype=bf16", "--to=plain"}).err, IsEmpty());
  EXPECT_TRUE(read_file(root / "watched/model.safetensors") ==
              read_file(root / "plain/model.safetensors"));
}

TEST_F(ProgressBars, AnAverageShowsEachCheckpoint) {
  EXPECT_THAT(drawn_by({"average", "run", "--last=2", "--to=mean"}),
              AllOf(HasSubstr("verifying step 1 ["), HasSubstr("verifying step 2 ["),
                    ContainsRegex("writing \\[#+\\] 100% of 1.05 MB\r +\r$")));
}

}  // namespace
}  // namespace stepkeep::test
