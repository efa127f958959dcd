#pragma once

#include "save/saves.hpp"

namespace stepkeep {

/// Makes the exports of `export_every_steps`, each from a checkpoint that has just been committed,
/// on a thread of their own. Every rank makes the same calls.
class IntervalExports {
 public:
  IntervalExports(const Settings& settings, const Environment& environment, Repository& repository,
                  Coordinator& ranks, Reporter& reporter, Saves& saves)
      : settings_(settings),
        environment_(environment),
        repository_(repository),
        ranks_(ranks),
        reporter_(reporter),
        saves_(saves) {}

  // On the trainer's thread, while no save is under way.

  /// Throws if nothing in `live` can be exported. Makes the last export that was due, if a crash
  /// has lost it.
  void training_began(Items& items, const std::vector<CapturedItem>& live);
  /// No export is due up to `step`, from which the run goes on.
  void go_on_from(Step step) { last_step_ = step; }
  /// Whether a save of `step` would be the first since a multiple.
  [[nodiscard]] bool is_due(Step step) const {
    const auto interval = settings_.export_every_steps;
    return interval && step / *interval > last_step_ / *interval;
  }
  /// Whether such a save must have the weights that `trainable_only` would leave out.
  [[nodiscard]] bool needs_frozen_weights() const { return needs_frozen_weights_; }
  /// Whether a save of `step` could take the place of the checkpoint that is being exported.
  [[nodiscard]] bool may_be_exporting(Step step) const {
    return settings_.export_every_steps && step == last_step_;
  }

  /// On the home thread, for a save that was due. It first waits for the export before.
  void committed(Step step, const Published& save);

 private:
  void require_exportable(const std::vector<CapturedItem>& live);
  /// The first checkpoint since the last multiple, unless there is an export since then.
  [[nodiscard]] const Entry* find_unexported() const;
  /// `entry` is null on the other ranks.
  void begin(const Entry* entry);

  const Settings& settings_;
  const Environment& environment_;
  Repository& repository_;
  Coordinator& ranks_;
  Reporter& reporter_;
  Saves& saves_;
  Step last_step_ = 0;
  bool needs_frozen_weights_ = true;
};

}  // namespace stepkeep
