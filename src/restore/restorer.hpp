#pragma once

#include "items/items.hpp"
#include "policy/keep_live.hpp"
#include "policy/renaming.hpp"
#include "restore/choose.hpp"
#include "restore/load.hpp"
#include "restore/local_save_reader.hpp"
#include "restore/rank_reader.hpp"

namespace stepkeep {

/// What a restore asks of a checkpoint.
struct RestoreRequest {
  Scope scope{};
  Json contract{};  ///< The pinned one.
  Renames rename{};
  /// Whether the live weights are still those that `Items` has noted as the starting ones.
  bool has_starting_weights = false;
  bool needs_training_state = false;  ///< The run is to go on from it, whatever is skipped.
};

/// A checkpoint that all ranks have verified, with this rank's part of each item.
struct VerifiedCheckpoint {
  struct Item {
    State state;
    bool is_own = true;  ///< If not, the count of ranks has changed, and it is the first rank's.
  };

  Origin origin;
  std::shared_ptr<RankReader> reader;
  std::map<std::string, Item> items{};
  std::shared_ptr<LocalSaveReader> local{};  ///< Null unless it is in `local_dir`.
};

/// A checkpoint that every item on every rank has accepted. No live value has changed so far.
struct CheckedRestore {
  Origin origin;
  std::shared_ptr<RankReader> reader;  ///< The tensors in `load` read through it.
  bool is_local = false;
  Load load{};
  std::map<std::string, bool> is_own{};  ///< By item that will be restored.
  ResumedOptions options{};
  std::vector<std::string> left_out{};  ///< The saved items and tensors that no rank loads.
};

/// The stages of a restore, in their order. Every rank takes each, on the trainer's thread, while
/// no save is under way.
class Restorer {
 public:
  Restorer(const Settings& settings, Disk disk, Coordinator& ranks, Reporter& reporter,
           const Interrupt& interrupt, Items& items, Chooser& chooser)
      : settings_(settings),
        disk_(disk),
        ranks_(ranks),
        reporter_(reporter),
        interrupt_(interrupt),
        items_(items),
        chooser_(chooser) {}

  /// Chooses among the main rank's `lookup`, and verifies.
  VerifiedCheckpoint verify(const Lookup& lookup, const RestoreRequest& request);
  /// Verifies the local save `name`, or throws damage.
  VerifiedCheckpoint verify(const LocalTier& tier, const std::string& name,
                            const RestoreRequest& request);
  CheckedRestore check(VerifiedCheckpoint saved, const RestoreRequest& request);
  /// Changes the live state.
  void apply(Load& checked, StagingBuffer& buffer);
  /// After `apply`: tells `Items` what it has been given, and reports the restore.
  Start note_and_report(const CheckedRestore& checked, const Scope& scope);

 private:
  /// What the checks of this rank's items leave open.
  struct Findings {
    // The saved tensors that it does not load.
    std::vector<std::string> left_out;
    std::vector<std::string> for_other_ranks;
    /// By item: of the live weights that the save has left out.
    std::map<std::string, Fingerprint> frozen_weights;
  };

  /// Collective. The result is for the main rank, and returns the changes that the settings accept.
  std::function<std::vector<std::string>(const Entry&)> manifest_check(
      const RestoreRequest& request);
  /// Collective.
  [[nodiscard]] std::shared_ptr<RankReader> open(const Entry& entry) const;
  /// Verifies this rank's share of the files, and reads its part of each item.
  std::map<std::string, VerifiedCheckpoint::Item> read_items(RankReader& reader,
                                                             const Scope& scope) const;
  void warn_of_flaws(const Entry& entry, const std::vector<std::string>& accepted);
  Findings check_items(VerifiedCheckpoint& saved, const RestoreRequest& request,
                       CheckedRestore& checked);
  /// Returns the saved tensors that have no use.
  std::vector<std::string> check_item(const std::string& name, VerifiedCheckpoint::Item saved,
                                      const RestoreRequest& request, CheckedRestore& checked,
                                      Findings& findings);
  /// `recorded` has, by item, the saved digest for the layout of each `live` one, if there is one.
  void require_same_frozen_weights(const Entry& entry,
                                   const std::map<std::string, Fingerprint>& live,
                                   const std::map<std::string, std::string>& recorded);
  /// Collective. The main rank decides, as a checkpoint records its options.
  ResumedOptions choose_options(const VerifiedCheckpoint& saved);
  /// False for another run's checkpoint, as `init_from` names one.
  [[nodiscard]] bool is_of_this_run(const Entry& entry) const;
  void warn(const Entry& about, std::string message) {
    reporter_.warn(about.step(), about.path, std::move(message));
  }

  const Settings& settings_;
  Disk disk_;
  Coordinator& ranks_;
  Reporter& reporter_;
  const Interrupt& interrupt_;
  Items& items_;
  Chooser& chooser_;
  bool has_restored_ = false;  ///< If so, the run has accepted the program's options.
};

/// How the item's live weights that are `left_out` of a save differ from those that it was trained
/// on.
std::vector<Difference> compare_frozen_weights(const ItemRecord& record, const Items& items,
                                               const std::string& item,
                                               const std::vector<std::string>& left_out,
                                               bool has_starting_weights, const Coordinator& ranks,
                                               Reporter& reporter);

}  // namespace stepkeep
