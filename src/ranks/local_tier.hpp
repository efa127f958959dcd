#pragma once

#include "base/reporter.hpp"
#include "ranks/coordinator.hpp"
#include "store/nodes/node_folder.hpp"

namespace stepkeep {

/// `local_dir` on all the nodes together. It does not change once it is made, so any thread may use
/// it.
class LocalTier {
 public:
  /// Where a rank stands among those of its node.
  struct Seat {
    std::size_t index = 0;
    std::size_t count = 1;
  };

  /// Collective: finds out which ranks share a node, and says if there will be fewer copies than
  /// wanted.
  LocalTier(const Settings& settings, Disk disk, Coordinator& ranks, Reporter& reporter);

  [[nodiscard]] const NodeFolder& folder() const { return folder_; }
  [[nodiscard]] const Seat& seat() const { return seat_; }
  /// These two are for the main rank.
  [[nodiscard]] const Nodes& nodes() const { return nodes_; }
  [[nodiscard]] std::size_t copies() const { return copies_; }

  /// Collective: the names of the series' saves on any node, newest first. The main rank's `series`
  /// counts.
  [[nodiscard]] std::vector<std::string> list(const std::optional<LocalSeries>& series) const;
  /// Does this rank's transfers, out of the save's `folder` and into it.
  void move(const std::vector<Transfer>& transfers, const Path& folder) const;
  /// Deletes the other saves from this node, as far as it can.
  void keep_only(const std::string& name) const noexcept;

 private:
  void find_nodes();
  void choose_copies(const Settings& settings, Reporter& reporter);

  Disk disk_;
  Coordinator& ranks_;
  NodeFolder folder_;
  Nodes nodes_;
  bool has_transport_ = false;  ///< On all ranks.
  std::size_t copies_ = 1;
  Seat seat_;
};

}  // namespace stepkeep
