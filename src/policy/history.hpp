#pragma once

// A run's checkpoints and their order.

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "format/checksums.hpp"
#include "format/journal.hpp"
#include "format/manifest.hpp"
#include "stepkeep/error.hpp"

namespace stepkeep {

/// A folder that is one of stepkeep's checkpoints.
struct Entry {
  static constexpr std::size_t mirror_tier = 1;
  static constexpr std::size_t local_tier = 2;

  std::filesystem::path path{};
  std::string name{};
  Manifest manifest{};
  Checksums checksums{};             ///< As its commit file lists them.
  std::uint64_t manifest_bytes = 0;  ///< If it was read from its folder.
  /// Which of the run's tiers holds it. 0 is the run's home.
  std::size_t tier = 0;
  /// Its tier cannot move it aside, so it stays under its name even if it is damaged.
  bool stays_in_place = false;
  /// Why the manifest cannot be trusted. If set, `manifest` and `checksums` are empty.
  std::optional<Error> problem{};

  [[nodiscard]] Step step() const { return manifest.step; }
  /// Whether the commit file lists a SHA256SUMS.
  [[nodiscard]] bool has_sha256_sums() const;
  /// The size of the commit file, or of one that it lists.
  [[nodiscard]] std::uint64_t bytes_of(std::string_view file) const;
  [[nodiscard]] bool is_healthy() const { return !problem && manifest.unhealthy.empty(); }
  [[nodiscard]] bool is_shed() const { return !manifest.shed.empty(); }
  /// Whether its run can go on from it.
  [[nodiscard]] bool is_whole() const { return is_healthy() && !manifest.partial && !is_shed(); }
  /// Such an entry stays as it is for good, and takes no other's place.
  [[nodiscard]] bool is_exempt() const {
    return problem || !manifest.tag.empty() || name != manifest.folder;
  }
};

/// Entries in the order of `is_older`. Those with a `problem` have no known place and come first.
using History = std::vector<Entry>;

/// The point of training that it holds.
inline std::pair<std::int64_t, Step> position_of(const Entry& entry) {
  return {entry.manifest.generation, entry.step()};
}

/// The order of one line: by position, and then by which continues which.
bool is_older(const Entry& left, const Entry& right);

/// Whether `entry` holds a later point of training than `point`.
bool is_ahead(const Entry& entry, const Entry& point);

/// Whether `later` is the same job's second save of a step, made when that step had ended an epoch.
/// It takes the place of `earlier`.
bool is_saved_again(const Manifest& earlier, const Manifest& later);

/// Whether both are one save, and neither has shed what the other has.
inline bool is_same_save(const Entry& left, const Entry& right) {
  return left.manifest.id == right.manifest.id && left.manifest.shed == right.manifest.shed;
}

bool contains(const History& history, const Entry& entry);  ///< By its id.

/// The ids of the runs that the entries belong to.
std::set<std::string> runs_in(const History& history);

/// The newest entry with a readable manifest, or null.
const Entry* newest(const History& history);
/// The id of `newest`, or a word that stands for none.
std::string last_id(const History& history);
/// The entry that "latest" means: the newest healthy one, or null.
const Entry* newest_healthy(const History& history);
/// The newest with that name, or null.
const Entry* find_named(const History& history, std::string_view name);

/// The healthy entries of the newest run that have the metric, best first. If two have the
/// same value, one with all items comes first, and then the older. NaN never ranks.
std::vector<const Entry*> ranked(const History& history, const Retention& rules);
bool is_better(double left, double right, BestMode mode);

}  // namespace stepkeep
