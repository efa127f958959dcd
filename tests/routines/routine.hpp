#pragma once

#include "support/ranks.hpp"

namespace stepkeep::test {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

/// Tests one settings file of samples/routines/, with its run folder moved to a scratch folder.
class Routine : public WithRanks {
 protected:
  explicit Routine(std::string file) : file_(std::move(file)) {}

  /// The file's settings, and then each `key=value`.
  Settings settings(const std::vector<std::string>& changes = {}) const {
    Settings result;
    result.read(fs::path(STEPKEEP_ROUTINES_DIR) / file_);
    result.dir = dir;
    for (const auto& change : changes) result.set(change);
    return result;
  }

  /// What `ls` shows of the run folder.
  std::vector<std::string> visible() const {
    auto names = names_in(dir);
    std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
    return names;
  }

 private:
  std::string file_;
};

inline Json read_json(const fs::path& file) { return parse_json(read_file(file), file.native()); }

}  // namespace stepkeep::test
