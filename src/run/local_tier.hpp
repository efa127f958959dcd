#pragma once

#include "run/context.hpp"
#include "store/nodes/node_folder.hpp"

namespace stepkeep {

/// The fast tier: `local_dir` on all the nodes together. Every rank makes the same calls.
class LocalTier {
 public:
  /// Finds out which ranks share a node, and says if there will be fewer copies than wanted.
  explicit LocalTier(RunContext& run);

  [[nodiscard]] const NodeFolder& folder() const { return folder_; }
  /// These two are for the main rank.
  [[nodiscard]] const Nodes& nodes() const { return nodes_; }
  [[nodiscard]] std::size_t copies() const { return copies_; }

  /// The names of the series' saves on any node, newest first. The main rank's `series` counts.
  std::vector<std::string> list(const std::optional<LocalSeries>& series);
  /// Verifies what each node has of a save, and gives all its manifest. Throws damage.
  Entry open(const std::string& name);
  /// After `open`: brings each node the files that its ranks will read, and those that they have
  /// `missed` so far. Throws damage unless the nodes have all files between them.
  void fetch(const Entry& entry, const FileNames& missed);
  /// Does this rank's transfers, out of the save's `folder` and into it.
  void move(const std::vector<Transfer>& transfers, const Path& folder) const;
  /// Deletes the other saves from this node, as far as it can. It is no collective call.
  void keep_only(const std::string& name) const noexcept;

 private:
  /// Where a rank stands among those of its node.
  struct Seat {
    std::size_t index = 0;
    std::size_t count = 1;
  };

  void find_nodes();
  void choose_copies();

  RunContext& run_;
  NodeFolder folder_;
  Nodes nodes_;
  bool has_transport_ = false;  ///< On all ranks.
  std::size_t copies_ = 1;
  Seat seat_;
  FileNames held_;  ///< The files of the open save that this rank answers for.
};

}  // namespace stepkeep
