#pragma once

#include "policy/contract.hpp"
#include "restore/load.hpp"
#include "run/step_saver.hpp"
#include "store/checkpoint/checkpoint_reader.hpp"
#include "weights/warm_start.hpp"

namespace stepkeep {

/// Loads checkpoints into the live state. Each load verifies and checks everything, on all ranks,
/// before a live value changes. Every rank makes the same calls.
class Restorer {
 public:
  Restorer(RunContext& run, SaveEngine& engine, StepSaver& saver)
      : run_(run), engine_(engine), saver_(saver) {}

  /// For `on_train_begin`: locks the run folder, and restores what the settings ask for, unless a
  /// `restore` or `rollback` has chosen the start.
  Start resume();
  Start restore(const std::string& which, const RestoreOptions& options);
  Start rollback(const std::string& which);
  LoadReport load_weights(const std::string& source, const LoadOptions& options);
  [[nodiscard]] const Start& last_restore() const { return last_restore_; }
  /// The name of the local save that the last `resume` took, or an empty string.
  [[nodiscard]] const std::string& resumed_local_save() const { return resumed_local_save_; }

 private:
  struct SavedItem {
    State state;
    bool is_own = true;  ///< If not, the count of ranks has changed, and it is the first rank's.
  };
  using SavedItems = std::map<std::string, SavedItem>;
  using KeptOptions = std::map<std::string, std::set<std::string>>;  ///< By item.
  /// The saved tensors that this rank does not load.
  struct Unused {
    std::vector<std::string> left_out;
    std::vector<std::string> for_other_ranks;
  };
  /// On the main rank, after the checks: makes the run's history go on from that checkpoint.
  using Settle = std::function<void(const Origin&)>;

  /// What all ranks must agree on before they start or load anything.
  [[nodiscard]] boost::json::object terms(const Scope& scope) const;
  /// Takes the frozen weights for those that a new process starts with, if nothing has changed
  /// them.
  void note_starting_weights();
  /// For the main rank: the items that going on from `entry` would lose.
  std::vector<std::string> dropped_items(const Entry& entry, const Scope& scope);
  /// For the main rank. Empty means a fresh start, for which the folder is then ready.
  std::optional<Lookup> look_for_a_start();
  /// Resumes from the fast tier, unless the home is as far or none of the saves there is whole.
  std::optional<Start> resume_from_nodes(const Settle& settle);
  /// Resumes from the home's newest usable checkpoint that is not behind `step` of `series`, if
  /// any.
  std::optional<Start> resume_from_home_at(const LocalSeries& series, Step step,
                                           const Settle& settle);
  Start load_local_save(const std::string& name, const Settle& settle);
  void save_before_loading();
  /// Fills `saved` with this rank's part of each item.
  Origin read_checkpoint(const Lookup& lookup, const Scope& scope, SavedItems& saved);
  /// The main rank alone has the `lookup`. Without `settle`, that waits for the first save or step.
  Start load(const Lookup& lookup, const Scope& scope, const Settle& settle,
             const Renames& rename = {});
  Unused check_items(Load& checked, const Origin& origin, const Scope& scope, SavedItems& saved,
                     KeptOptions& kept);
  /// Returns the saved tensors that have no use.
  std::vector<std::string> check_item(Load& checked, const Entry& entry, const std::string& name,
                                      SavedItem saved, const std::set<std::string>& kept);
  /// Records which options hold from here on, and warns once of the program's that do not.
  void note_options(const Entry& entry, const SavedItems& saved, const KeptOptions& kept);
  Weights read_weights_from(const std::string& source, const std::string& item);
  /// How the live weights that are `left_out` differ from those that the saved ones were trained
  /// on.
  std::vector<Difference> compare_frozen_weights(const ItemRecord& record, const std::string& item,
                                                 const std::vector<std::string>& left_out);
  void apply(Load& checked);

  RunContext& run_;
  SaveEngine& engine_;
  StepSaver& saver_;
  std::vector<std::string> overridden_;  ///< What `note_options` has last warned of.
  Start last_restore_;
  std::string resumed_local_save_;
  FileNames missed_files_;                  ///< By the loads so far.
  std::optional<CheckpointReader> reader_;  ///< During a load.
};

}  // namespace stepkeep
