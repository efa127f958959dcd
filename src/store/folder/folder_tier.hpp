#pragma once

#include "store/tier.hpp"

namespace stepkeep {

/// A folder, without its run's lock.
class FolderTier final : public Tier {
 public:
  FolderTier(Disk disk, Path dir) : Tier(std::move(dir)), disk_(disk) {}

  Disk files() override { return disk_; }
  Catalog catalog() override { return read_catalog(disk_, address()); }
  std::string final_id() override;

  /// Publishes what `write` puts into a new folder as `destination`, which is no part of a run's
  /// history. It may go on beside a live run.
  static Entry publish_export(Disk disk, const Path& destination, CommitMode mode,
                              const std::function<Entry(const Path& staged)>& write);

 private:
  Disk disk_;
};

}  // namespace stepkeep
