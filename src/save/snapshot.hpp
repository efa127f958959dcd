#pragma once

#include "items/frozen_weights.hpp"
#include "ranks/variants.hpp"
#include "save/checkpoint_writer.hpp"
#include "save/written_files.hpp"

namespace stepkeep {

/// One rank's files of one save, on their way from the live state to the disk. The trainer's thread
/// fills the pipeline while a background thread empties it.
struct Snapshot {
  Step step = 0;
  bool overlaps = false;
  std::optional<WrittenFiles> written_files{};  ///< Where writers cannot use the staged folder.
  /// Null after a `failure`. The rank then goes on only to keep in step with the others.
  std::unique_ptr<CheckpointWriter> writer{};
  std::exception_ptr failure{};
  /// A copy, if the snapshot was taken before the orders could say what of it to write.
  OwnState own{};
  std::shared_ptr<const LeftOutWeights> frozen{};  ///< See `SaveJob`.

  /// Ends the copying, which may be waiting for room.
  void abort(const std::exception_ptr& cause) const {
    if (writer) writer->pipeline().abort(cause);
  }
};

}  // namespace stepkeep
