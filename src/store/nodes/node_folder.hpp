#pragma once

#include "io/disk.hpp"
#include "policy/placement.hpp"

namespace stepkeep {

/// One run's folder in a node's `local_dir`. It has a folder for each local save, with those of the
/// checkpoint's files that this node holds. Nothing there is trusted before it is verified.
class NodeFolder {
 public:
  /// What a job leaves in the folder, so that others can tell whose saves these are.
  struct Note {
    std::int64_t job = 0;
    std::string run_id{};
    Path dir{};            ///< As this node sees it.
    bool is_held = false;  ///< By a live job.
  };

  /// `run` tells the runs that share `local_dir` apart.
  NodeFolder(Disk disk, const Path& local_dir, std::string_view run);

  [[nodiscard]] const Path& path() const { return path_; }
  /// The other runs' folders in `local_dir`.
  [[nodiscard]] std::vector<NodeFolder> neighbours() const;
  /// Comes before any write. Only its owner can enter the folder, as `local_dir` is often shared.
  void create() const { disk_.ensure_private_folder(path_); }

  /// A new name for a save.
  static std::string name_for(const Manifest& save);
  static Step step_of(std::string_view name);
  /// None, if the folder cannot be read.
  [[nodiscard]] std::set<std::string> saves() const;

  // To find out which ranks see this same folder. A rank that cannot write there is alone.
  void sign_in(const std::string& attempt, int rank) const;
  [[nodiscard]] int lowest_signed_in(const std::string& attempt, int rank) const;
  void sign_out(const std::string& attempt, int rank) const;

  /// The save's manifest, if this node has a good copy of that.
  [[nodiscard]] std::optional<Entry> entry_of(const std::string& name) const;
  /// Takes every `count`th of the save's files that are here, from the `first`.
  [[nodiscard]] FileNames share_of(const std::string& save, std::size_t first,
                                   std::size_t count) const;

  /// For a job that begins: deletes all but the save `kept`, and leaves its note, which is held for
  /// as long as the result lives.
  [[nodiscard]] std::optional<OutputFile> take(const Note& note, const std::string& kept) const;
  /// That of the last job, if any.
  [[nodiscard]] std::optional<Note> note() const;
  /// Deletes every save but `kept`, unless a job after `job` has taken the folder.
  void keep_only(const std::string& kept, std::int64_t job) const;
  /// Moves the saves of `other` here.
  void adopt(const NodeFolder& other) const;
  void remove() const { disk_.remove_scratch(path_); }

 private:
  NodeFolder(Disk disk, Path path) : disk_(disk), path_(std::move(path)) {}

  Disk disk_;
  Path path_;
};

}  // namespace stepkeep
