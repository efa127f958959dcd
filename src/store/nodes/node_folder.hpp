#pragma once

#include "io/disk.hpp"
#include "policy/placement.hpp"

namespace stepkeep {

/// One run's folder in a node's `local_dir`. It has a folder for each local save, with those of the
/// checkpoint's files that this node holds. Nothing there is trusted before it is verified.
class NodeFolder {
 public:
  /// `run` tells the runs that share `local_dir` apart.
  NodeFolder(Disk disk, const Path& local_dir, std::string_view run);

  [[nodiscard]] const Path& path() const { return path_; }
  /// Comes before any write. Only its owner can enter the folder, as `local_dir` is often shared.
  void create() const { disk_.ensure_private_folder(path_); }

  /// A new name for a save. Those of one series sort by step.
  static std::string name_for(const LocalSeries& series, Step step);
  static Step step_of(std::string_view name);
  /// None, if the folder cannot be read.
  [[nodiscard]] std::set<std::string> saves_of(const LocalSeries& series) const;

  // To find out which ranks see this same folder. A rank that cannot write there is alone.
  void sign_in(const std::string& attempt, int rank) const;
  [[nodiscard]] int lowest_signed_in(const std::string& attempt, int rank) const;
  void sign_out(const std::string& attempt, int rank) const;

  /// The save's manifest, if this node has a good copy of that.
  [[nodiscard]] std::optional<Entry> entry_of(const std::string& name) const;
  /// Takes every `count`th of the entry's files that are here, from the `first`.
  [[nodiscard]] FileNames share_of(const Entry& entry, std::size_t first, std::size_t count) const;

  /// Deletes every save but this one. Without any, the folder itself goes too.
  void keep_only(const std::string& name) const;

 private:
  Disk disk_;
  Path path_;
};

}  // namespace stepkeep
