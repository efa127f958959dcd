#pragma once

#include <optional>

#include "stepkeep/event.hpp"
#include "store/commit.hpp"
#include "store/tier.hpp"

namespace stepkeep {

/// A run folder. Writing needs its lock. It reports each checkpoint that it moves or deletes.
class FolderTier final : public Tier {
 public:
  enum class Purpose : std::uint8_t {
    train,  ///< The run no longer counts as finished.
    write,
    tidy,  ///< It must work on a full disk, where saving should not start.
  };

  FolderTier(Disk disk, Path dir, Listener report)
      : Tier(std::move(dir)), disk_(disk), report_(std::move(report)) {}

  /// Creates and locks the folder, and clears what a crash has left.
  void lock(CommitMode mode, Purpose purpose);
  void unlock();
  [[nodiscard]] bool is_locked() const { return commit_ != nullptr; }

  Disk files() override { return disk_; }
  Catalog catalog() override { return read_catalog(disk_, address()); }
  std::string final_id() override;
  void read_part(const Path& file, std::uint64_t offset, std::span<std::byte> out) override;

  void prepare_to_write() override;
  /// Throws Error{already_exists} if the name is foreign.
  Path stage(const Entry& entry, PublishMode mode) override;
  std::unique_ptr<IncomingFile> receive(const Path& file) override;
  void publish(const Path& staged, Entry entry, PublishMode mode) override;
  void remove(const History& entries) override;
  void write_journal(Journal journal) override;
  void mark_final(const std::string& id) override;

  // While it is locked.

  /// What `catalog` would read, kept up to date in memory.
  [[nodiscard]] const Catalog& contents() const { return contents_; }
  [[nodiscard]] const History& history() const { return contents_.history; }
  [[nodiscard]] bool can_rename() const { return mode_ != CommitMode::marker; }
  /// Whether something that is no checkpoint has this name. An empty folder does not count.
  [[nodiscard]] bool is_foreign(const std::string& name) const;
  /// Removes a folder from `stage` that is not going to be published.
  void abandon(const Path& staged) noexcept;
  /// Deletes the checkpoint that `publish` has replaced.
  void remove_replaced(const std::string& name);
  /// Moves a live checkpoint, if there is one of that name, into set-aside/.
  void set_aside(const std::string& name, const std::string& reason);
  /// Adds metrics to the checkpoints of `step` in the run `run_id`. False if there is none.
  bool add_metrics(const std::string& run_id, Step step, const Metrics& metrics);
  /// Makes the file `pointer` name `latest`, unless it already does.
  void write_pointer(const std::string& pointer, const Entry& latest);

  /// Publishes what `write` puts into a new folder as `destination`, which is no part of a run's
  /// history. It needs no run's lock, and may go on beside a live run.
  static Entry publish_export(Disk disk, const Path& destination, CommitMode mode,
                              const std::function<Entry(const Path& staged)>& write);

 private:
  template <class Change>
  void changing(const Change& change);
  void read_folder();
  [[nodiscard]] bool owns(const Entry& entry) const;
  void move_aside(Entry entry, const std::string& reason);

  Disk disk_;
  Listener report_;
  std::optional<OutputFile> lock_;  ///< Empty where the file system has no locks.
  CommitMode mode_ = CommitMode::rename;
  std::unique_ptr<Commit> commit_;
  Catalog contents_;
  bool needs_recovery_ = false;
};

}  // namespace stepkeep
