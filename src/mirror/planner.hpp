#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <set>

#include "mirror/remote.hpp"
#include "stepkeep/event.hpp"

namespace stepkeep {

/// Decides, on the main rank, what goes into the bucket and what leaves it. Safe from any thread.
class Planner {
 public:
  struct Upload {
    Entry entry;
    std::string folder;  ///< In the bucket.
  };

  Planner(const Settings& settings, Disk disk, Bucket& bucket, Listener report);

  /// What the bucket held when it was last read. The first call reads it, for a run to start from,
  /// and throws if that fails, or if it holds another run than the run folder does.
  Catalog seen();
  /// The same, without that first request.
  [[nodiscard]] std::optional<Catalog> last_seen() const;

  /// Brings the bucket's journal up to date, prunes it, and claims a folder for the newest local
  /// checkpoint that it lacks and that retention would keep.
  std::optional<Upload> next_upload();
  void commit(const Upload& upload);
  /// Whether the local checkpoint is between `next_upload` and `end_upload`.
  [[nodiscard]] bool is_uploading(const Entry& entry) const;
  void end_upload();
  /// The bucket is not pruned while the run folder is not: an older checkpoint is being loaded.
  void allow_pruning(bool allowed) { may_prune_ = allowed; }

 private:
  /// Throws Error{already_exists} if another run or job uses the prefix.
  Catalog read();
  void accept(const Catalog& remote);
  void tidy(const Catalog& local, const Catalog& remote);

  const Settings& settings_;
  Disk disk_;
  Listener report_;

  std::mutex bucket_mutex_;  ///< Held during requests.
  Remote remote_;
  std::set<std::string> known_ids_;  ///< There at the start, or claimed since.
  std::set<std::string> uploaded_;   ///< By id, since the last fork.
  std::size_t forks_ = 0;
  std::atomic<bool> may_prune_ = true;

  mutable std::mutex mutex_;  ///< Never held for long.
  std::optional<Catalog> last_seen_;
  std::string uploading_;
};

}  // namespace stepkeep
