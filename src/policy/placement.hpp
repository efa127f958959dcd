#pragma once

// Which node holds which files of a local save, and how they get there.

#include <map>
#include <set>
#include <string>
#include <vector>

#include "policy/history.hpp"

namespace stepkeep {

/// Ranks that see the same `local_dir` are one node.
class Nodes {
 public:
  Nodes() = default;
  /// `leaders` has, by rank, the lowest rank of its node.
  explicit Nodes(const std::vector<int>& leaders);

  [[nodiscard]] std::size_t count() const { return ranks_.size(); }
  [[nodiscard]] std::size_t of(std::size_t rank) const { return node_of_.at(rank); }
  [[nodiscard]] const std::vector<int>& ranks_on(std::size_t node) const { return ranks_.at(node); }

 private:
  std::vector<std::size_t> node_of_;
  std::vector<std::vector<int>> ranks_;
};

/// A file on its way from one rank's node to another's.
struct Transfer {
  int from = 0;
  int to = 0;
  std::string name{};
  std::uint64_t bytes = 0;
};

/// By rank: those that it sends or receives. All lists follow one order, so none waits in a circle.
using Transfers = std::vector<std::vector<Transfer>>;
using FileNames = std::set<std::string>;

/// Brings each rank's files to the next nodes, until `copies` nodes have them.
Transfers plan_copies(const Entry& entry, const std::vector<FileNames>& written, const Nodes& nodes,
                      std::size_t copies);

/// The sizes of a save's manifest and commit file, by name.
using ManifestFiles = std::map<std::string, std::uint64_t>;
ManifestFiles manifest_files(const Entry& entry);

/// Brings those files to the first `copies` nodes, of which the main rank's is one. `held` is by
/// rank, and empty for one that lacks them. Throws Error{file_list_mismatch} if all do.
Transfers plan_manifests(const std::vector<ManifestFiles>& held, const Nodes& nodes,
                         std::size_t copies);

/// Gives each rank's node the files that it wants, from a rank that holds them. Both are by rank.
/// Throws Error{file_list_mismatch} if no rank does.
Transfers plan_fetches(const Entry& entry, const std::vector<FileNames>& wanted,
                       const std::vector<FileNames>& held, const Nodes& nodes);

/// By rank: the files that a restore will read, if the ranks hold what they held at the save.
/// `also` are those that each has missed, which bring the rest of their parts along. The manifest
/// brings the commit file.
std::vector<FileNames> files_to_restore(const Entry& entry, const std::vector<FileNames>& also,
                                        const Nodes& nodes);

}  // namespace stepkeep
