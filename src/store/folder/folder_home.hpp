#pragma once

#include <optional>

#include "store/folder/commit.hpp"
#include "store/home_tier.hpp"

namespace stepkeep {

/// A run folder as a run's home.
class FolderHome final : public HomeTier {
 public:
  FolderHome(Disk disk, Path dir, Fence fence, Listener report)
      : disk_(disk), dir_(std::move(dir)), fence_(std::move(fence)), report_(std::move(report)) {}

  Catalog catalog() override { return read_catalog(disk_, dir_); }
  /// Creates the folder if need be.
  void lock(CommitMode mode, Purpose purpose) override;
  void unlock() override;
  std::optional<Ownership::Place> shared_place() override;
  void take_over() override;
  void prepare_to_write() override;

  /// Throws Error{already_exists} if something that is no checkpoint has the name.
  Staged stage(const Entry& entry, PublishMode mode) override;
  void publish(const Path& staged, Entry entry, PublishMode mode) override;
  void clean_up_after(const std::string& name, PublishMode mode) override;
  void abandon(const Path& staged) noexcept override;

  void remove(const History& entries) override;
  void shed(const Shedding& plan) override;
  void separate(const Entry& older, const Entry& newer) override;
  /// Moves the checkpoint into set-aside/.
  void set_aside(const std::string& name, const std::string& reason) override;
  void restore_set_aside(Journal journal) override;
  Path add_export(Disk source, const Entry& entry) override;
  void write_journal(Journal journal) override;
  void write_pointer(const std::string& pointer, const Entry& latest) override;
  void mark_final(const std::string& id) override;

 private:
  template <class Change>
  void changing(const Change& change);
  void lock_afresh(CommitMode mode, Purpose purpose);
  void use_commit_mode(CommitMode mode);
  void read_folder();
  void keep_out_format_1();
  [[nodiscard]] bool owns(const Entry& entry) const;
  void move_aside(Entry entry, const std::string& reason);
  void move_back_returning();

  Disk disk_;
  Path dir_;
  Fence fence_;
  Listener report_;
  std::optional<OutputFile> lock_;  ///< Empty where the file system has no locks.
  std::unique_ptr<Commit> commit_;
  bool is_lock_exclusive_ = false;  ///< It keeps out the jobs of other hosts too.
  bool is_only_writer_ = false;     ///< What is half written is then a leftover.
  bool needs_recovery_ = false;
  bool keeps_out_format_1_ = false;
  bool is_marked_final_ = false;
};

}  // namespace stepkeep
