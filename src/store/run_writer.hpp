#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "policy/resume.hpp"
#include "stepkeep/event.hpp"
#include "store/catalog.hpp"
#include "store/commit.hpp"
#include "store/overall.hpp"

namespace stepkeep {

/// The one writer of a run folder. It acts on what the policies decide, and reports what it moves
/// or deletes. One thread at a time may use it.
class RunWriter {
 public:
  /// Freeing space must work on a full disk, where training should not start.
  enum class Purpose : std::uint8_t { train, tidy };

  /// Creates and locks `dir`, and recovers.
  RunWriter(Disk disk, Path dir, CommitMode mode, Purpose purpose, Listener report);

  /// Finishes or undoes whatever a failed call has left half done, and reads the folder again if
  /// others have added or removed anything. It must come between a failed call and the next.
  void refresh();

  [[nodiscard]] const Catalog& catalog() const { return catalog_; }
  [[nodiscard]] const History& history() const { return catalog_.history; }
  [[nodiscard]] CommitMode mode() const { return mode_; }
  [[nodiscard]] const Commit& commit() const { return *commit_; }
  /// With what `know_mirror` was last told of.
  [[nodiscard]] Catalog overall() const { return stepkeep::overall(catalog_, mirrored_); }
  /// Takes over the mirror's rollbacks, and counts its checkpoints as the run's from now on.
  void know_mirror(Catalog remote);
  /// The highest generation so far, here or in the mirror.
  [[nodiscard]] std::int64_t generation() const;

  /// Whether something that is no checkpoint has this name. An empty folder does not count.
  [[nodiscard]] bool is_foreign(const std::string& name) const;
  /// Creates the folder to write the checkpoint `name` in. Throws Error{already_exists} if the name
  /// is foreign.
  Path stage(const std::string& name, Landing landing);
  /// Commits `entry`, whose files are durable in `staged`. Once this returns, it survives a power
  /// cut.
  void publish(const Path& staged, Entry entry, Landing landing);
  /// Deletes the checkpoint that `publish` has replaced, if any.
  void drop_replaced(const std::string& name);

  /// Makes `target` the newest checkpoint: records that durably, then sets aside all that are ahead
  /// of it. `reasons` says why, by name; the others are "rolled back".
  void fork_at(const Entry& target, const std::map<std::string, std::string>& reasons);
  void set_aside(const std::string& name, const std::string& reason);
  /// Deletes checkpoints of the catalog: live ones, or ones that are set aside.
  void prune(const std::vector<const Entry*>& entries);

  /// Adds metrics to the checkpoints of `step` in the run `run_id`. False if there is none.
  bool add_metrics(const std::string& run_id, Step step, const Metrics& metrics);
  /// Makes the file `pointer` name the newest healthy checkpoint, unless it already does.
  void update_pointer(const std::string& pointer);

 private:
  template <class Change>
  void changing(const Change& change);
  void read_folder();
  [[nodiscard]] bool owns(const Entry& entry) const;
  [[nodiscard]] Path free_place_aside(const std::string& name) const;
  void move_aside(Entry entry, const std::string& reason);
  void write_journal(Journal journal);

  Disk disk_;
  Path dir_;
  Listener report_;
  std::optional<OutputFile> lock_;
  CommitMode mode_;
  std::unique_ptr<Commit> commit_;
  Catalog catalog_;
  Catalog mirrored_;
  bool is_half_done_ = false;
};

}  // namespace stepkeep
