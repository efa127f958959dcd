#pragma once

#include <optional>
#include <vector>

#include "base/parallel.hpp"
#include "format/layout.hpp"
#include "policy/division.hpp"
#include "policy/history.hpp"
#include "policy/sharing.hpp"
#include "save/pipeline.hpp"
#include "store/checkpoint/complete.hpp"

namespace stepkeep {

/// The count of files that keeps this host busy. All ranks plan with that of rank 0.
std::size_t lanes_of(const Settings& settings, const HostShare& share = {});

FileLayout layout_for(const Settings& settings, std::size_t lanes, const RankInfo& rank_info);

/// The files that the rank at `rank_info` writes.
CheckpointPlan plan_for(std::vector<CapturedItem> items, const Settings& settings,
                        std::size_t lanes, const RankInfo& rank_info = {});

struct StagingNeed {
  std::size_t bytes = 0;
  std::optional<int> device{};  ///< One that will copy into it.
};

/// The memory that writing these files would take.
StagingNeed staging_need(const std::vector<FilePlan>& files, const Settings& settings,
                         const HostShare& share);

/// Writes one rank's files. The snapshot and `write` run at the same time, on two threads.
class CheckpointWriter {
 public:
  CheckpointWriter(CheckpointPlan plan, const Settings& settings, StagingBuffer& buffer,
                   const HostShare& share = {});

  /// For the trainer's thread to take the snapshot with.
  Pipeline& pipeline() { return pipeline_; }
  /// Returns when the files' contents are durable in `staged`. Unchanged ones may be shared with
  /// the `originals`, which lie beside that folder.
  Contribution write(Disk disk, const Path& staged, const Originals& originals = {});

 private:
  Contribution written_;
  Pipeline pipeline_;
};

}  // namespace stepkeep
