#pragma once

#include "run/save_engine.hpp"

namespace stepkeep {

/// Turns the live state into saves and exports, where the loop's state allows them. Every rank
/// makes the same calls.
class StepSaver {
 public:
  /// Why a save is made, which decides what it may do.
  enum class Occasion : std::uint8_t {
    plain,           ///< The state may change as soon as the call returns.
    periodic,        ///< A trigger has fired, so the caller need not hear of a refusal at once.
    overlapping,     ///< The same, and `on_before_optimizer_step` comes before the state changes.
    before_loading,  ///< It does not prune, which could take the wanted checkpoint.
  };

  StepSaver(RunContext& run, SaveEngine& engine) : run_(run), engine_(engine) {}

  /// Empty if some rank's callback has failed in that step, which is then not saved.
  std::optional<Path> save(Step step, const SaveOptions& options, Occasion occasion,
                           bool is_automatic = false);
  /// Saves the current step to the fast tier.
  void save_locally(Occasion occasion);
  [[nodiscard]] bool has_unsaved_step() const;
  /// Makes the current step durable, unless it is. Returns false if that cannot be done.
  bool secure_step(Occasion occasion);
  Path export_weights(const ExportOptions& options);
  /// Lets the saves go on from a checkpoint that `restore` has loaded, or refuses to.
  void settle_origin();

 private:
  [[nodiscard]] Manifest describe_state(Step step) const;
  [[nodiscard]] SaveJob prepare(Step step, const SaveOptions& options, Occasion occasion) const;
  void keep_changed_weights(const Scope& scope);

  RunContext& run_;
  SaveEngine& engine_;
};

}  // namespace stepkeep
