#pragma once

#include <atomic>
#include <map>
#include <optional>

#include "environment.hpp"
#include "policy/metric_watch.hpp"
#include "policy/schedule.hpp"
#include "ranks/ballot.hpp"
#include "run/choose.hpp"
#include "run/items.hpp"
#include "run/load.hpp"
#include "run/reporter.hpp"
#include "run/saver.hpp"
#include "signals.hpp"
#include "stepkeep/checkpointer.hpp"

namespace stepkeep {

/// What a Checkpointer does, without the delivery of events and background failures. It asks the
/// policies, and has the Saver and the Load act. Hooks are in run_hooks.cpp, saving in
/// run_saving.cpp, and loading in run_loading.cpp.
class Checkpointer::Run {
 public:
  Run(Settings given, Environment outside);

  const Settings settings;
  const Environment environment;
  Reporter reporter;
  Interrupt interrupt;
  Team team;
  Items items;
  Json contract;
  Json metadata;
  Json progress;
  Start last_restore;
  std::atomic<bool> save_requested = false;
  Saver saver;

  [[nodiscard]] bool is_forked_copy() const {
    return saver.is_forked_copy() || team.is_forked_copy();
  }
  void join_world(World world);
  void track(const std::string& name, std::shared_ptr<Stateful> item,
             std::optional<Sharing> sharing);
  /// Finishes what is in flight, and lets go of the folder and the ranks. See `Team::leave`.
  void release(std::string_view reason);

  Start train_begin();
  void before_optimizer_step();
  Control step_end(Step step);
  Control evaluation(Step step, const Metrics& metrics);
  Control epoch_end();
  Control poll();
  void train_end();
  void failure();
  void hold_saves() { is_holding_saves_ = true; }
  Control release_saves(bool failed, bool stopped);
  [[nodiscard]] bool is_updating() const { return schedule_.phase() == Schedule::Phase::updating; }

  Path save(Step step, const SaveOptions& options);
  Path export_weights(const ExportOptions& options);

  Start restore(const std::string& which, const RestoreOptions& options);
  Start rollback(const std::string& which);
  LoadReport load_weights(const std::string& source, const LoadOptions& options);
  [[nodiscard]] std::vector<CheckpointInfo> list() const;
  void verify(const std::string& which) const;

 private:
  /// Why a save is made, which decides what it may do.
  enum class Occasion : std::uint8_t {
    trigger,         ///< Training goes on through the hooks, so the copy may overlap with it.
    call,            ///< The state may change as soon as it returns.
    before_loading,  ///< As `call`. It does not prune, which could take the wanted checkpoint.
  };

  /// Settles what a load means for the run folder. Without one, that waits for `settle_origin`.
  using BeforeTouching = std::function<Lineage(RunWriter&, const Origin&)>;

  void require_training(std::string_view hook) const;
  void take_metrics(Step step, const Metrics& metrics);
  /// For a Checkpointer that only evaluates. Returns whether the run has a checkpoint of `step`.
  bool record_for_saved_step(Step step, const Metrics& metrics);
  void weights_reach(Step step);
  void report_warnings(Stage stage);
  /// With `trainable_only`, records the frozen weights as those that a new process starts with.
  /// Does nothing once this Checkpointer has trained, saved or restored.
  void note_starting_weights(const Scope& wanted);
  void prepare_first_save();
  [[nodiscard]] bool wants_to_stop() const;
  Wishes sense();
  /// Saves if that is due, and stops if that is wanted. Several ranks go by `agreed`.
  Control act(Wishes agreed);
  bool is_held(Step step);
  void watch_the_deadline();
  void warn_of_missing_metric();
  void finish();
  void close(std::string_view reason);

  [[nodiscard]] Scope scope(const std::optional<std::vector<std::string>>& skip = {},
                            std::optional<bool> trainable_only = {}) const;
  [[nodiscard]] Manifest describe_state(Step step) const;
  void require_savable(Step step) const;
  SaveJob prepare_save(Step step, const SaveOptions& options, Occasion occasion);
  /// Empty if some rank's callback has failed in that step, which is then not saved.
  std::optional<Path> start_save(Step step, const SaveOptions& options, Occasion occasion);
  void keep_changed_weights(const Scope& wanted);
  [[nodiscard]] bool has_unsaved_step() const;
  /// Makes the current step durable, unless it is. Returns false if that cannot be done.
  bool secure_step(Occasion occasion);

  /// What all ranks must agree on before they start or load anything.
  [[nodiscard]] boost::json::object terms(const Scope& wanted) const;
  Start resume();
  /// For the main rank. Empty means a fresh start, for which the folder is then ready.
  std::optional<Lookup> look_for_a_start();
  /// Lets the saves go on from a checkpoint that `restore` has loaded, or refuses to.
  void settle_origin();
  /// Refuses to go on with an item that was tracked too late to get its saved state.
  void require_all_restored() const;
  void save_before_loading();
  [[nodiscard]] Lookup find(const Catalog& catalog, const std::string& which) const;
  /// For the main rank: looks in the mirror too.
  Lookup find_anywhere(const Catalog& local, const std::string& which);
  [[nodiscard]] Retention ranking_rules(const Catalog& catalog) const;
  /// Verifies and checks a checkpoint, calls `before_touching`, and loads it. The main rank alone
  /// has the `lookup`, and makes that call.
  Start load(const Lookup& lookup, const Scope& wanted, const BeforeTouching& before_touching);
  /// Throws Error{contract_mismatch} unless the live weights that are `left_out` are those that the
  /// checkpoint was trained on.
  void require_same_frozen_weights(const Entry& entry, const std::string& item,
                                   const std::vector<std::string>& left_out);
  void apply(Load& checked);
  [[nodiscard]] std::size_t threads() const;

  Schedule schedule_;
  MetricWatch metric_watch_;
  std::optional<Deadline> deadline_;
  double guessed_save_seconds_ = 0;
  std::optional<SignalWatch> signals_;
  std::atomic<bool> out_of_time_ = false;
  bool training_ = false;
  bool stopped_ = false;
  bool loop_fences_ = false;  ///< It has been seen to call `on_before_optimizer_step`.
  bool has_begun_ = false;    ///< It has trained, saved or restored.
  bool has_written_ = false;  ///< It has trained or saved.
  bool callback_stopped_ = false;
  bool is_holding_saves_ = false;
  std::optional<Wishes> held_back_;  ///< What a hook would have acted on, but for `hold_saves`.
  int new_steps_ = 0;                ///< Since `train_begin`, counted up to 2.
  bool half_restored_ = false;
  std::optional<Start> chosen_start_;   ///< From a `restore` or `rollback` before training.
  std::optional<Origin> unsettled_;     ///< Restored, and not yet trained on or saved from.
  std::vector<std::string> untracked_;  ///< Items that the last restore had no place for.
  std::map<Step, Metrics> metrics_;     ///< Of the current step and later ones.
  std::optional<Ballot> ballot_;  ///< While several ranks train. Last, as its thread uses the rest.
};

}  // namespace stepkeep
