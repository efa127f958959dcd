#pragma once

#include "run/annotations.hpp"
#include "run/loop_state.hpp"
#include "save/saves.hpp"
#include "save/unchanged_tensors.hpp"
#include "weights/interval_exports.hpp"

namespace stepkeep {

/// Turns the live state into saves and exports, where the loop's state allows them. Every rank
/// makes the same calls.
class StepSaver {
 public:
  /// Why a save is made, which decides what it may do.
  enum class Occasion : std::uint8_t {
    plain,        ///< The state may change as soon as the call returns.
    chosen,       ///< As `plain`, at a moment that the program has chosen: a call, or its end.
    periodic,     ///< A trigger has fired, so the caller need not hear of a refusal at once.
    overlapping,  ///< As `periodic`, and `on_before_optimizer_step` comes before the state changes.
    before_loading,  ///< It does not prune, which could take the wanted checkpoint.
  };

  StepSaver(const Settings& settings, const Environment& environment, Coordinator& ranks,
            Reporter& reporter, HistoryWriter& history, Items& items, Annotations& annotations,
            LoopState& state, Saves& saves)
      : settings_(settings),
        environment_(environment),
        ranks_(ranks),
        reporter_(reporter),
        history_(history),
        items_(items),
        annotations_(annotations),
        state_(state),
        saves_(saves) {}

  /// While no save is under way. `live` is the state that training begins with.
  void training_began(Step step, std::vector<CapturedItem>& live, const HomeTier& home);
  /// Waits for the save before. Empty if some rank's callback has failed in that step, which is
  /// then not saved.
  std::optional<Path> save(Step step, const SaveOptions& options, Occasion occasion,
                           bool is_automatic = false);
  /// Saves the current step to `local_dir`.
  void save_locally(Occasion occasion);
  /// Makes the current step durable, unless it is. Returns false if that cannot be done.
  bool save_and_wait_if_unsaved(Occasion occasion);
  Path export_weights(const ExportOptions& options);
  /// Lets the saves go on from a checkpoint that `restore` has loaded, or refuses to.
  void continue_history_from_restore();

  [[nodiscard]] bool has_unsaved_step() const;
  /// Whether the last save was of `step`, and only automatic, so that retention will soon take it.
  [[nodiscard]] bool is_saved_only_automatically(Step step) const {
    return automatic_step_ == step;
  }
  /// Whether the program's own triggers can count on a save of `step`.
  [[nodiscard]] bool has_lasting_save(Step step) const {
    return saves_.record.has_saved(step) && !is_saved_only_automatically(step);
  }
  void set_automatic_step(std::optional<Step> step) { automatic_step_ = step; }

 private:
  [[nodiscard]] bool reports_epochs() const {
    return state_.position().epoch > 0 || settings_.every_epochs;
  }
  [[nodiscard]] Manifest describe_state(Step step) const;
  /// Throws unless the live state may be saved so.
  [[nodiscard]] SaveJob capture(Step step, const SaveOptions& options, Occasion occasion) const;
  /// As `capture`, but a failure goes into the job, for all ranks to hear.
  [[nodiscard]] SaveJob try_capture(Step step, const SaveOptions& options, Occasion occasion) const;
  /// Collective. As `try_capture`, with all frozen weights that are known to have changed.
  [[nodiscard]] SaveJob job_for(Step step, const SaveOptions& options, Occasion occasion);
  /// Whether weights that the job leaves out have changed. It may leave part of that check to the
  /// job itself.
  bool leaves_out_changed_weights(SaveJob& job) const;

  const Settings& settings_;
  const Environment& environment_;
  Coordinator& ranks_;
  Reporter& reporter_;
  HistoryWriter& history_;
  Items& items_;
  Annotations& annotations_;
  LoopState& state_;
  Saves& saves_;
  UnchangedTensors unchanged_{environment_.least_shared_bytes};
  IntervalExports exports_{settings_, environment_, reporter_};
  std::optional<Step> automatic_step_;
};

}  // namespace stepkeep
