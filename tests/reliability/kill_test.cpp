#include <chrono>

#include "reliability/effort.hpp"
#include "reliability/trainer.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

/// The mode of saving and the mode of committing.
using Modes = std::tuple<std::string, std::string>;

class RealKill : public InScratchFolder, public ::testing::WithParamInterface<Modes> {
 protected:
  Step promised = 0;  ///< The last step that a trainer has reported as committed, or resumed at.

  [[nodiscard]] std::vector<std::string> arguments(Step steps) const {
    return {"train",
            std::to_string(steps),
            "dir=" + dir.string(),
            "keep_last=2",
            "mode=" + std::get<0>(GetParam()),
            "commit=" + std::get<1>(GetParam())};
  }

  /// Reads up to `limit` lines, holds them to what was promised, and returns the last.
  std::string follow(const Trainer& trainer, int limit = std::numeric_limits<int>::max()) {
    std::string last;
    for (std::string line; limit-- > 0 && !(line = trainer.read_line()).empty(); last = line) {
      const auto word = line.substr(0, line.find(' '));
      EXPECT_THAT(word, Not(::testing::AnyOf("error", "failed", "fell_back"))) << line;
      if (word != "resumed" && word != "committed") continue;
      const auto step = std::stoll(line.substr(word.size()));
      EXPECT_GE(step, promised) << line;
      promised = step;
    }
    return last;
  }
};

TEST_P(RealKill, AtRandomMomentsEndsWithTheBitsOfAnUnbrokenRun) {
  std::mt19937 random(7);
  const Checkpointer reader({.dir = dir});
  for (int kills = by_effort(6, 25, 500); kills > 0; --kills) {
    Trainer trainer(arguments(1'000'000));
    // Counting lines first spreads the kills over start-up and saves on a machine of any speed.
    follow(trainer, pick(random, 0, 6));
    std::this_thread::sleep_for(std::chrono::microseconds(pick(random, 0, 8000)));
    ASSERT_TRUE(trainer.kill());
    follow(trainer);
    for (const auto& info : reader.list()) reader.verify(info.path);
  }
  ASSERT_GT(promised, 0);
  const auto steps = reader.list().back().step + 3;
  const auto bits = follow(Trainer(arguments(steps)));
  EXPECT_THAT(bits, ::testing::StartsWith("bits "));
  EXPECT_THAT(steps_in(reader), ElementsAre(steps - 1, steps));

  promised = 0;
  EXPECT_EQ(bits, follow(Trainer({"train", std::to_string(steps), "every_steps=1000000",
                                  "dir=" + (root / "unbroken").string()})));
}

INSTANTIATE_TEST_SUITE_P(, RealKill,
                         ::testing::Values(Modes{"async", "rename"}, Modes{"sync", "rename"},
                                           Modes{"async", "marker"}),
                         [](const auto& modes) {
                           return std::get<0>(modes.param) + "_" + std::get<1>(modes.param);
                         });

}  // namespace
}  // namespace stepkeep::test
