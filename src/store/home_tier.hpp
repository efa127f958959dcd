#pragma once

#include "stepkeep/event.hpp"
#include "store/tier.hpp"

namespace stepkeep {

/// The tier that `dir` names. A checkpoint is committed once it is there. Writing needs its lock,
/// and it reports each checkpoint that it sets aside or deletes.
class HomeTier : public Tier {
 public:
  enum class Purpose : std::uint8_t {
    train,  ///< The run no longer counts as finished.
    write,
    tidy,  ///< No save follows. It must work on a full disk, and takes no bucket from a live job.
  };

  /// Makes this the one writer, and clears what a crash has left. If it is that already, it catches
  /// up as `prepare_to_write` does.
  virtual void lock(CommitMode mode, Purpose purpose) = 0;
  virtual void unlock() = 0;
  [[nodiscard]] virtual bool is_locked() const = 0;
  /// Whether it is a folder into which other programs can write.
  [[nodiscard]] virtual bool is_mounted() const = 0;

  // While it is locked.

  /// What `catalog` would read, kept up to date in memory.
  [[nodiscard]] const Catalog& contents() const { return contents_; }
  [[nodiscard]] const History& history() const { return contents_.history; }
  /// Whether a checkpoint can stay until the one that takes its name is committed.
  [[nodiscard]] virtual bool can_replace() const = 0;
  /// Whether something that is no checkpoint keeps a save from this name.
  [[nodiscard]] virtual bool is_foreign(const std::string& name) const = 0;
  /// Where the checkpoint `name` will be, once `staged` is published.
  [[nodiscard]] virtual Path destination_of(const Path& staged, const std::string& name) const = 0;
  /// Removes a folder from `stage` that is not going to be published.
  virtual void abandon(const Path& staged) noexcept = 0;
  /// Deletes the checkpoint that `publish` has replaced.
  virtual void remove_replaced(const std::string& name) = 0;
  /// Takes a live checkpoint, if there is one of that name, out of the run's history.
  virtual void set_aside(const std::string& name, const std::string& reason) = 0;
  /// Records the undo of a rollback, after which the history has the checkpoints that it restores,
  /// and lacks those that it abandons. A crash leaves all of that done, or none.
  virtual void restore_set_aside(const Rollback& undo) = 0;
  /// Makes the file `pointer` name `latest`, unless it already does.
  virtual void write_pointer(const std::string& pointer, const Entry& latest) = 0;
  /// Adds metrics to the checkpoints of `step` in the run `run_id`. False if there is none.
  bool add_metrics(const std::string& run_id, Step step, const Metrics& metrics);

 protected:
  using Tier::Tier;

  Catalog contents_;
};

/// For how long a save outwaits a busy server. The other ranks must outwait that in turn.
inline double bucket_patience(const Settings& settings) { return settings.timeout_seconds / 2; }

/// `settings.dir`, as a folder or a prefix in a bucket.
std::unique_ptr<HomeTier> open_home(const Settings& settings, const Environment& environment,
                                    Listener report);

}  // namespace stepkeep
