#pragma once

// What a run has learned since its checkpoints were published, which never change themselves.

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "stepkeep/callback.hpp"

namespace stepkeep {

/// Abandons every checkpoint of `runs` that is of an earlier generation than `generation` and newer
/// than the one it went back to.
struct Rollback {
  std::int64_t generation = 0;
  std::int64_t from_generation = 0;
  Step from_step = 0;
  /// The ids of the runs that were there. A hidden journal outlives `rm -r dir/*`, and must mean
  /// nothing to the next run. None means all.
  std::set<std::string> runs{};
  /// The id of the checkpoint that it went back to, which no earlier rollback abandons. May be
  /// empty.
  std::string target{};
  /// The ids of the checkpoints that it took out of the history, oldest first, for an undo.
  std::vector<std::string> set_aside{};
  /// For the undo of a rollback: that one's `set_aside`. No earlier rollback abandons those either.
  std::vector<std::string> restored{};

  auto operator<=>(const Rollback&) const = default;
};

/// Says which saves in the nodes' `local_dir` carry this run on. Without it, none does.
struct LocalSeries {
  std::string id{};  ///< Their folders' names start with it.
  std::string run_id{};
  std::int64_t generation = 0;
  /// The run's newest checkpoint, if it has one. Whoever deletes that wants to go further back.
  std::string after{};

  bool operator==(const LocalSeries&) const = default;
};

struct Journal {
  std::vector<Rollback> rollbacks{};              ///< Stored under the key "forks".
  std::map<std::string, Metrics> late_metrics{};  ///< By the manifest's `id`.
  /// A bucket's checkpoints that a resume has passed over, which cannot be moved: "FOLDER ID".
  std::set<std::string> passed_over{};
  std::optional<LocalSeries> local{};
  /// The ids of checkpoints that an undo has made live, until they have left set-aside/.
  std::set<std::string> returning{};
};

std::string encode_journal(const Journal& journal);
/// Throws Error{malformed}, also if the text is not what was written: a wrong digit here could
/// delete the best checkpoint.
Journal parse_journal(std::string_view text, std::string_view source);

}  // namespace stepkeep
