// Shows that the power-cut tests can fail: without any one kind of sync, they do.

#include <fnmatch.h>

#include "reliability/crashes.hpp"
#include "reliability/effort.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

struct SyncKind {
  std::string name;
  std::string needed_in;              ///< A scenario that fails without it. Empty for a courtesy.
  std::vector<std::string> patterns;  ///< See Crashes::heeds_sync.
};

std::ostream& operator<<(std::ostream& out, const SyncKind& kind) { return out << kind.name; }

/// A sync belongs to the first kind that matches it.
const std::vector<SyncKind>& sync_kinds() {
  static const std::vector<SyncKind> kinds{
      {"LockHoldersName", "", {"*/.stepkeep-lock a*", "*/.stepkeep-job a*"}},
      {"PointerDraft", "LaterSaveAndPointerOnLocal", {"*-current.json after *"}},
      {"NewestPointer", "", {"* after *current.json"}},
      {"JournalDraft", "RollbackOnLocal", {"*-.stepkeep-journal.json after *"}},
      {"JournalInPlace", "RollbackOnBucket", {"*/.stepkeep-journal.json after *"}},
      {"JournalInRecovery", "LateMetricOnBucket", {"*/.stepkeep-journal.json at start-up"}},
      {"NameOfTheJournalDraft", "LateMetricOnBucket", {"/runs/lm after create *journal.json"}},
      {"NameOfTheJournal", "LateMetricOnLocal", {"/runs/lm after *journal.json"}},
      {"ParentOfANewFolder", "FirstSaveOnLocal", {"* after make_folder *"}},
      {"ParentOfAFolderThatIsThere",
       "FirstSaveOnLocal",
       {"/runs a*", "/runs/lm after remove /runs/lm/.stepkeep-scratch-????????????????",
        "/runs/lm after remove /runs/lm/step-????????",
        "/runs/lm/set-aside after remove /runs/lm/step-????????"}},
      {"CopiesSetAside", "RollbackOnBucket", {"*/set-aside/*.[js]* after *"}},
      {"TensorFile", "FirstSaveOnLocal", {"*.safetensors after *"}},
      {"ValueFile", "FirstSaveOnLocal", {"*/model.json after *"}},
      {"TrackedFile", "TrackedFilesOnLocal", {"*/words.txt after *"}},
      {"FoldersOfTrackedFiles", "TrackedFilesOnLocal", {"*/assets after *", "*/data after *"}},
      {"Manifest", "FirstSaveOnLocal", {"*/manifest.json after *"}},
      {"Checksums", "FirstSaveOnLocal", {"*/XXH128SUMS after *"}},
      {"StagingFolder", "FirstSaveOnLocal", {"*scratch-* after create */XXH128SUMS"}},
      {"BothFoldersOfAMove", "SetAsideDamagedManifestOnLocal", {"* after rename */set-aside/*"}},
      {"ParentAfterPublishing", "FirstSaveOnLocal", {"* after rename */step-*"}},
      {"ParentBeforeDeleting", "PruneOnLocal", {"* after rename */.stepkeep-scratch-*"}},
      {"ChecksumsInRecovery", "FirstSaveOnBucket", {"*/XXH128SUMS at start-up"}},
      {"FlaggedFolderInRecovery", "FirstSaveOnBucket", {"*/step-* at start-up"}},
      {"RunFolderInRecovery", "PruneOnLocal", {"* at start-up"}},
      {"Flag", "FirstSaveOnBucket", {"* after create */.stepkeep-unfinished"}},
      {"NameOfTheChecksums", "FirstSaveOnBucket", {"* after create */XXH128SUMS"}},
      {"NamesBeforeTheChecksums", "FirstSaveOnBucket", {"* after create *"}},
      {"RemovalOfTheFlag",
       "SetAsideDamagedManifestOnBucket",
       {"*/step-* after remove */.stepkeep-unfinished"}},
      {"ParentAfterTheMarker", "FirstSaveOnBucket", {"* after remove */.stepkeep-unfinished"}},
      {"RemovalOfTheChecksums", "PruneOnBucket", {"* after remove */XXH128SUMS"}},
      {"RemovalsBeforeTheFlag", "PruneOnBucket", {"*/step-* after remove */step-*/*"}},
  };
  return kinds;
}

std::string kind_of(const std::string& sync) {
  for (const auto& kind : sync_kinds()) {
    for (const auto& pattern : kind.patterns) {
      if (fnmatch(pattern.c_str(), sync.c_str(), 0) == 0) return kind.name;
    }
  }
  return "";
}

Scenario scenario_named(const std::string& name) {
  for (const auto& scenario : scenarios_on({Mount::local, Mount::bucket})) {
    if (::testing::PrintToString(scenario) == name) return scenario;
  }
  throw std::out_of_range(name);
}

std::vector<SyncKind> needed_kinds() {
  auto kinds = sync_kinds();
  std::erase_if(kinds, [](const SyncKind& kind) { return kind.needed_in.empty(); });
  return kinds;
}

using MissingSync = ::testing::TestWithParam<SyncKind>;

TEST_P(MissingSync, BreaksAPromise) {
  if (by_effort(true, false, false)) GTEST_SKIP() << "it tests the tests, which need no sanitizer";
  Crashes crashes({.kills = 1});
  crashes.heeds_sync = [](const std::string& sync) { return kind_of(sync) != GetParam().name; };
  const auto scenario = scenario_named(GetParam().needed_in);
  EXPECT_THROW(crashes.run(scenario), BrokenPromise);
}

INSTANTIATE_TEST_SUITE_P(, MissingSync, ::testing::ValuesIn(needed_kinds()),
                         ::testing::PrintToStringParamName());

TEST(Syncs, EachIsOfAKnownKind) {
  for (const auto& scenario : scenarios_on({Mount::local, Mount::bucket})) {
    Crashes crashes({});
    crashes.heeds_sync = [&](const std::string& sync) {
      EXPECT_NE(kind_of(sync), "") << scenario << ": " << sync;
      return true;
    };
    crashes.record(scenario.prepare(), scenario.act);
  }
}

}  // namespace
}  // namespace stepkeep::test
