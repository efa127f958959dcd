#include "reliability/simulated_disk.hpp"

#include <set>

#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

using ::testing::UnorderedElementsAre;

class Simulation : public ::testing::Test {
 protected:
  SimulatedDisk files;
  Disk disk{files};

  /// Each state that a power cut could leave, as "path=contents" for all that it holds.
  [[nodiscard]] std::set<std::string> outcomes() const {
    std::set<std::string> states;
    for (const auto& state : files.state().after_power_cuts(8)) {
      std::string text;
      for (const auto& [path, bytes] : state.contents()) text += path + "=" + std::string(bytes);
      states.insert(text);
    }
    return states;
  }
};

TEST_F(Simulation, SyncingAFileDoesNotSaveItsName) {
  disk.write_file("/a", "text");
  EXPECT_THAT(outcomes(), UnorderedElementsAre("", "/a=text"));
  disk.sync_folder("/");
  EXPECT_THAT(outcomes(), ElementsAre("/a=text"));
}

TEST_F(Simulation, SyncingAFolderSavesNothingThatItsNamesLeadTo) {
  disk.make_folder("/d");
  disk.write_file("/d/a", "");
  disk.sync_folder("/");
  EXPECT_THAT(outcomes(), UnorderedElementsAre("/d/=", "/d/=/d/a="));
}

TEST_F(Simulation, UnsyncedBytesAreKeptDroppedCutShortOrGarbled) {
  disk.create("/a").write("text");
  disk.sync_folder("/");
  EXPECT_THAT(outcomes(),
              UnorderedElementsAre("/a=text", "/a=", "/a=te",
                                   ::testing::AllOf(::testing::SizeIs(7), Not("/a=text"))));
}

TEST_F(Simulation, ChangesSurviveInAnyOrderAndARenameIsWholeOrAbsent) {
  disk.write_file("/a", "1");
  disk.write_file("/b", "2");
  disk.sync_folder("/");
  disk.rename("/a", "/c");
  disk.remove("/b");
  EXPECT_THAT(outcomes(), UnorderedElementsAre("/a=1/b=2", "/a=1", "/b=2/c=1", "/c=1"));
}

}  // namespace
}  // namespace stepkeep::test
