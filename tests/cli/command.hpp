#pragma once

// Runs the real `stepkeep` program on a scratch run folder.

#include "support/ranks.hpp"

namespace stepkeep::test {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using Words = std::vector<std::string>;

struct Outcome {
  int status = -1;
  std::string out;
  std::string err;

  [[nodiscard]] Json json() const { return parse_json(out, "stdout"); }
};

/// Whether the command ended with `status`, and printed all the `words` on stderr.
::testing::AssertionResult refused(const Outcome& outcome, int status, const Words& words);

/// The `step` of each object in an array.
std::vector<Step> steps_of(const Json& array);

/// All that can be read from a descriptor whose other end is closed.
std::string drain(int descriptor);

class Command : public InScratchFolder {
 protected:
  /// Runs in `root`. `out` and `err` name what to open in place of files that are read back.
  Outcome stepkeep(const Words& words, const fs::path& out = {}, const fs::path& err = {}) const;
  Words launcher;  ///< A command that runs `stepkeep`, such as one that limits it.
  /// The JSON result of a command that must end with `status`.
  Json json_of(Words words, int status = 0) const;

  /// Steps 10, 20, 30 and 40, of which 20 has the best `loss`. It arrives after that step's save.
  void train(Settings settings = {}) const;
  fs::path folder(Step step) const;
  /// The steps that are not set aside.
  std::vector<Step> live() const;
  /// Every path in the run folder with the time of its last change.
  std::map<fs::path, fs::file_time_type> fingerprint() const;
};

}  // namespace stepkeep::test
