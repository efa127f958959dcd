#pragma once

#include "store/tier.hpp"

namespace stepkeep {

/// The checkpoints that a user's word may mean.
struct Lookup {
  /// Oldest first, and never empty. A checkpoint's copy in the mirror comes just before it, and so
  /// is the next to be tried.
  History candidates;
  /// Whether the newest usable candidate is meant. If not, all are copies of one checkpoint.
  bool means_latest = false;

  /// This lookup without a fallback to an older checkpoint. Throws the `problem` of one that cannot
  /// be read, as it may be the newest.
  [[nodiscard]] Lookup exact() const;
  /// The first of `exact`'s copies to try.
  [[nodiscard]] Entry entry() const { return exact().candidates.back(); }
};

/// A run as it was at one moment, read-only. It alone says which checkpoint is "latest", "best", a
/// step, a tag or a path. See `Which`.
class RunView {
 public:
  /// Without a `best_metric` in `rules`, those of the newest checkpoint count. `copies` are the
  /// mirror's checkpoints. In a folder that no run has used, exports count as checkpoints.
  RunView(Environment environment, Path dir, Catalog catalog, Retention rules = {},
          History copies = {});
  /// What one tier holds. One checkpoint, or a pointer file, counts as a run.
  static RunView read(Tier& tier);
  /// What a tier's own address means: that of a checkpoint, a run or a pointer file.
  static Lookup find_in(Tier& tier);
  /// `find_in` for the tier at any path or address.
  static Lookup find_at(const Environment& environment, const Path& path) {
    return find_in(*open_tier(path, environment));
  }

  [[nodiscard]] const Catalog& catalog() const { return catalog_; }
  [[nodiscard]] const Retention& rules() const { return rules_; }
  /// Throws Error{not_found} or Error{none_usable}.
  [[nodiscard]] Lookup find(const std::string& which) const;
  /// Whether `which` is a keyword, or a step or a name of this run. Those come before any path.
  [[nodiscard]] bool knows(const std::string& which) const;
  /// Null if no checkpoint ranks.
  [[nodiscard]] const Entry* best() const;
  /// The live checkpoints, oldest first, followed by those set aside.
  [[nodiscard]] std::vector<CheckpointInfo> describe() const;
  /// Describes `entry` as the list does. It need not be in the list.
  [[nodiscard]] CheckpointInfo describe(const Entry& entry) const;

 private:
  [[nodiscard]] Lookup with_copies(const History& entries, bool means_latest) const;
  [[nodiscard]] const Entry* find_step_or_name(const std::string& which) const;

  Environment environment_;
  Path dir_;
  Catalog catalog_;
  Retention rules_;
  History copies_;
};

/// Whether `path` is a safetensors file, under any name, or an index of such files.
bool is_weights_file(Disk disk, const Path& path);

}  // namespace stepkeep
