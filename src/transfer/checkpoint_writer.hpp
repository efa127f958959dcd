#pragma once

#include <optional>
#include <vector>

#include "format/layout.hpp"
#include "policy/history.hpp"
#include "transfer/pipeline.hpp"

namespace stepkeep {

struct StagingNeed {
  std::size_t bytes = 0;
  std::optional<int> device{};  ///< One that will copy into it.
};

/// The memory that saving these items would take.
StagingNeed staging_need(std::vector<CapturedItem> items, const Settings& settings);

/// Turns captured items into the files of one checkpoint. The snapshot and `write` run at the same
/// time, on two threads.
class CheckpointWriter {
 public:
  /// `manifest` lacks only its items, files and health.
  CheckpointWriter(std::vector<CapturedItem> items, Manifest manifest, const Settings& settings,
                   StagingBuffer& buffer);

  /// For the trainer's thread to take the snapshot with.
  Pipeline& pipeline() { return pipeline_; }

  /// Writes all but SHA256SUMS into `staged`, durably, and takes in what others have put there.
  /// Throws Error{unhealthy} where `on_nan` refuses.
  Entry write(Disk disk, const Path& staged, const Path& destination);

 private:
  CheckpointWriter(CheckpointPlan plan, Manifest manifest, const Settings& settings,
                   StagingBuffer& buffer);

  void adopt_files(Disk disk, const Path& staged, Entry& entry) const;

  Manifest manifest_;
  OnNan on_nan_;
  std::size_t threads_;
  Pipeline pipeline_;
};

}  // namespace stepkeep
