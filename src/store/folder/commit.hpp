#pragma once

#include <memory>
#include <span>

#include "format/checksums.hpp"
#include "io/disk.hpp"
#include "stepkeep/settings.hpp"

namespace stepkeep {

/// How checkpoint folders appear and disappear whole on one file system.
/// Each call but `stage` and `abandon` is durable when it returns.
class Commit {
 public:
  virtual ~Commit() = default;

  /// Creates the empty folder in which to write what will become `destination`.
  [[nodiscard]] virtual Path stage(const Path& destination) const = 0;
  /// Writes the commit file into `staged`, whose other files are durable, and makes it
  /// `destination`. If this throws, `abandon` cleans up.
  virtual void publish(const Path& staged, const Checksums& checksums,
                       const Path& destination) const = 0;
  /// Removes a folder from `stage`, or one that a crash has left unfinished.
  virtual void abandon(const Path& staged) const = 0;

  /// Deletes checkpoints that share a parent. None is ever seen half deleted.
  virtual void discard(std::span<const Path> folders) const = 0;
  virtual void move(const Path& from, const Path& to) const = 0;
};

/// `mode` must not be `automatic`.
std::unique_ptr<Commit> make_commit(Disk disk, CommitMode mode);

/// Proves that `folder` can be written as `mode` says, and decides `automatic`: `rename`, unless
/// the mount refuses to rename a folder, or is known to do it in steps. Storage without folders
/// always gets `marker`.
CommitMode probe_commit_mode(Disk disk, const Path& folder, CommitMode mode);

}  // namespace stepkeep
