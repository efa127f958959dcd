#pragma once

// A run on a simulated disk, and a ledger of what its user has been promised.

#include <compare>
#include <optional>
#include <set>

#include "reliability/mounts.hpp"
#include "reliability/simulated_disk.hpp"
#include "support/toy.hpp"

namespace stepkeep::test {

inline const Path run_folder = "/runs/lm";
inline const Path tracked_folder = "/data";

inline Environment sharing_any_size(Environment outside) {
  outside.least_shared_bytes = 1;
  return outside;
}

/// Tells one checkpoint from another of its step. Each holds its stamp as the model's JSON value.
struct Stamp {
  Step step = 0;
  int process = 0;

  auto operator<=>(const Stamp&) const = default;
};

Stamp stamp_from(const Json& value);

/// Filled from events and from calls that have returned, never from the disk.
struct Ledger {
  std::set<Stamp> live;     ///< Reported as committed, or resumed from.
  std::set<Stamp> leaving;  ///< Damaged or being rolled back: either all live or all set aside.
  std::set<Stamp> set_aside;
  std::set<Stamp> returning;  ///< Being brought back: all live exactly if `leaving` is set aside.
  std::optional<Stamp> damaged;  ///< By the test.
  std::optional<Step> best;
  std::set<Path> exports;
  int processes = 0;

  auto operator<=>(const Ledger&) const = default;
};

/// All that outlasts a process.
struct World {
  Mount mount = Mount::local;
  Settings settings{};
  bool tracks_files = false;
  bool has_base = false;  ///< A frozen item, whose file the checkpoints share.
  DiskState disk{};
  Ledger ledger{};
};

/// One process in a World. It saves at every step, and keeps the ledger.
class Process {
 public:
  explicit Process(World world);

  SimulatedDisk disk;
  MountedFiles files;
  Toy base;
  Job job;

  void begin();
  void step();
  void save_again();
  void report_best_metric();
  void roll_back_to(Step target);
  /// As the command does it, in a process that is not training.
  void undo_rollback();
  void end();
  /// Flips a bit in a file of the checkpoint that this process saved last.
  void damage(const std::string& file);

  [[nodiscard]] bool is_training() const { return is_training_; }
  /// What the next process would find if this one were killed now.
  [[nodiscard]] World world() const;

 private:
  void record(const Event& event);
  void stamp(Step step);

  World world_;
  Path last_saved_;
  bool is_training_ = false;
};

/// Resumes, trains one step, and ends.
void carry_on(Process& process);

}  // namespace stepkeep::test
