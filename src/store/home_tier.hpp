#pragma once

#include <atomic>

#include "io/environment.hpp"
#include "policy/resume.hpp"
#include "stepkeep/event.hpp"
#include "store/catalog.hpp"
#include "store/checkpoint/shed.hpp"
#include "store/ownership.hpp"

namespace stepkeep {

/// Writes the tier that `dir` names. A checkpoint is committed once it is there. It reports each
/// checkpoint that it sets aside or deletes.
///
/// One thread at a time may use it. `catalog` and `is_locked` are safe from any.
class HomeTier {
 public:
  enum class Purpose : std::uint8_t {
    write,
    tidy,  ///< No save follows. It must work on a full disk.
  };
  struct Staged {
    Path folder;       ///< In which to write the files.
    Path destination;  ///< Where the checkpoint will be once it is published.
  };

  HomeTier(const HomeTier&) = delete;
  HomeTier& operator=(const HomeTier&) = delete;
  virtual ~HomeTier() = default;

  /// What is there now.
  virtual Catalog catalog() = 0;
  /// Gets ready to write, without harm to a live job. Where a lock can tell that there is one, it
  /// throws Error{locked}. If it is ready already, it catches up as `prepare_to_write` does.
  virtual void lock(CommitMode mode, Purpose purpose) = 0;
  virtual void unlock() = 0;
  [[nodiscard]] bool is_locked() const { return is_locked_; }

  // While it is locked.

  /// Where a job must record that it owns the run. Empty if the lock keeps all others out.
  virtual std::optional<Ownership::Place> shared_place() = 0;
  /// Throws if a job could not save here safely.
  virtual void require_fit() {}
  /// For the run's new owner: clears what earlier jobs have begun, so that they cannot commit it.
  virtual void take_over() = 0;

  /// What `catalog` would read, kept up to date in memory. Its `others` are only names that may
  /// keep a save out.
  [[nodiscard]] const Catalog& contents() const { return contents_; }
  [[nodiscard]] const History& history() const { return contents_.history; }
  /// Whether a checkpoint can stay until the one that takes its name is committed.
  [[nodiscard]] bool can_replace() const { return can_replace_; }
  /// Catches up with what others have done, or a failed call has left.
  virtual void prepare_to_write() = 0;

  // A save, in this order.

  virtual Staged stage(const Entry& entry, PublishMode mode) = 0;
  /// Makes the checkpoint visible, whole. Once this returns, it survives a power cut.
  virtual void publish(const Path& staged, Entry entry, PublishMode mode) = 0;
  /// Deletes what the published checkpoint `name` has replaced, and gets ready for pruning.
  virtual void clean_up_after(const std::string& name, PublishMode mode) = 0;
  /// Removes a folder from `stage` that is not going to be published.
  virtual void abandon(const Path& staged) noexcept = 0;

  // Other changes.

  /// Deletes checkpoints. Of the live ones, only `Repository::expendable` decides which.
  virtual void remove(const History& entries) = 0;
  /// Has a live checkpoint shed its training state.
  virtual void shed(const Shedding& plan) = 0;
  /// Gives `older` a file of its own for each that it shares with `newer`.
  virtual void separate(const Entry& /*older*/, const Entry& /*newer*/) {}
  /// Takes a live checkpoint, if there is one of that name, out of the run's history.
  virtual void set_aside(const std::string& name, const std::string& reason) = 0;
  /// Writes a journal that undoes a rollback, after which the history has the checkpoints that
  /// return, and lacks those that it abandons. A crash leaves all of that done, or none.
  virtual void restore_set_aside(Journal journal) = 0;
  /// Copies an export from `source` into exports/, and returns its path there. That is empty if the
  /// home has it already.
  virtual Path add_export(Disk source, const Entry& entry) = 0;
  virtual void write_journal(Journal journal) = 0;
  /// Makes the file `pointer` name `latest`, unless it already does.
  virtual void write_pointer(const std::string& pointer, const Entry& latest) = 0;
  /// Sets what `Tier::final_id` reads. Only readers that follow the run depend on it, so it never
  /// fails.
  virtual void mark_final(const std::string& id) = 0;
  /// Adds metrics to the checkpoints of `step` in the run `run_id`. False if there is none.
  bool add_metrics(const std::string& run_id, Step step, const Metrics& metrics);

 protected:
  HomeTier() = default;

  std::atomic<bool> is_locked_ = false;
  bool can_replace_ = true;
  Catalog contents_;
};

/// For how long a save outwaits a busy server. The other ranks must outwait that in turn.
inline double bucket_patience(const Settings& settings) { return settings.timeout_seconds / 2; }

/// `settings.dir`, as a folder or a prefix in a bucket. `fence` comes before each change.
std::unique_ptr<HomeTier> open_home(const Settings& settings, const Environment& environment,
                                    Fence fence, Listener report);

}  // namespace stepkeep
