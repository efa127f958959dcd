#pragma once

#include "restore/restorer.hpp"
#include "store/history_writer.hpp"

namespace stepkeep {

/// Finds where `on_train_begin` starts: at a local save that is ahead of the home, at the
/// checkpoint that `resume` or `init_from` names, or afresh. Every rank makes the same calls.
class StartFinder {
 public:
  StartFinder(const Settings& settings, const Environment& environment, Repository& repository,
              HistoryWriter& history, Coordinator& ranks, Reporter& reporter, Restorer& restorer)
      : settings_(settings),
        environment_(environment),
        repository_(repository),
        history_(history),
        ranks_(ranks),
        reporter_(reporter),
        restorer_(restorer) {}

  /// Empty means a fresh start. `tier` is null without a `local_dir`.
  std::optional<CheckedRestore> find(const LocalTier* tier, const RestoreRequest& request);

 private:
  /// Empty if none of the local saves is whole.
  std::optional<CheckedRestore> find_on_nodes(const LocalTier& tier, const RestoreRequest& request);
  /// The home's newest usable checkpoint that is not behind `step` of `series`, if any.
  std::optional<VerifiedCheckpoint> find_in_home(const LocalSeries& series, Step step,
                                                 const RestoreRequest& request);
  /// For the main rank: what the settings name. Empty means a fresh start.
  std::optional<Lookup> look_up();

  const Settings& settings_;
  const Environment& environment_;
  Repository& repository_;
  HistoryWriter& history_;
  Coordinator& ranks_;
  Reporter& reporter_;
  Restorer& restorer_;
};

}  // namespace stepkeep
