#pragma once

#include <optional>

#include "store/folder/commit.hpp"
#include "store/home_tier.hpp"

namespace stepkeep {

/// A run folder.
class FolderTier final : public HomeTier {
 public:
  FolderTier(Disk disk, Path dir, Listener report)
      : HomeTier(std::move(dir)), disk_(disk), report_(std::move(report)) {}

  Disk files() override { return disk_; }
  Catalog catalog() override { return read_catalog(disk_, address()); }
  std::string final_id() override;
  std::optional<bool> has_writer() override;
  void read_part(const Path& file, std::uint64_t offset, std::span<std::byte> out) override;

  void prepare_to_write() override;
  /// Throws Error{already_exists} if the name is foreign.
  Path stage(const Entry& entry, PublishMode mode) override;
  std::unique_ptr<IncomingFile> receive(const Path& file) override;
  void publish(const Path& staged, Entry entry, PublishMode mode) override;
  void remove(const History& entries) override;
  void write_journal(Journal journal) override;
  void mark_final(const std::string& id) override;

  /// Creates the folder if need be.
  void lock(CommitMode mode, Purpose purpose) override;
  void unlock() override;
  [[nodiscard]] bool is_locked() const override { return commit_ != nullptr; }
  [[nodiscard]] bool is_mounted() const override { return true; }
  [[nodiscard]] bool can_replace() const override { return mode_ != CommitMode::marker; }
  /// An empty folder does not count.
  [[nodiscard]] bool is_foreign(const std::string& name) const override;
  [[nodiscard]] Path destination_of(const Path& /*staged*/,
                                    const std::string& name) const override {
    return address() / name;
  }
  void abandon(const Path& staged) noexcept override;
  void remove_replaced(const std::string& name) override;
  /// Moves it into set-aside/.
  void set_aside(const std::string& name, const std::string& reason) override;
  void restore_set_aside(const Rollback& undo) override;
  void write_pointer(const std::string& pointer, const Entry& latest) override;

  /// Publishes what `write` puts into a new folder as `destination`, which is no part of a run's
  /// history. It needs no run's lock, and may go on beside a live run.
  static Entry publish_export(Disk disk, const Path& destination, CommitMode mode,
                              const std::function<Entry(const Path& staged)>& write);

 private:
  template <class Change>
  void changing(const Change& change);
  void lock_afresh(CommitMode mode, Purpose purpose);
  void read_folder();
  [[nodiscard]] bool owns(const Entry& entry) const;
  void move_aside(Entry entry, const std::string& reason);
  void move_back_returning();

  Disk disk_;
  Listener report_;
  std::optional<OutputFile> lock_;  ///< Empty where the file system has no locks.
  CommitMode mode_ = CommitMode::rename;
  std::unique_ptr<Commit> commit_;
  bool needs_recovery_ = false;
};

}  // namespace stepkeep
