#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "run/items.hpp"
#include "run/keeper.hpp"

namespace stepkeep {

struct SaveJob {
  Manifest manifest;  ///< Without its identity, lineage, items and files.
  std::vector<CapturedItem> items;
  std::vector<Items::Writer> writers;
  bool is_unfinished = false;  ///< A callback has failed in this step, so no rank saves it.
  bool prune = true;
  bool overlap = false;  ///< The deferred tensors stay unchanged until `end_overlap`.
};

/// One rank's side of one save. The ranks meet to begin it, each takes its snapshot and writes its
/// files, and they meet again for the Keeper to publish.
class Flight {
 public:
  /// What the first meeting has decided.
  enum class Clearance : std::uint8_t {
    go,
    unfinished,    ///< Some rank's step is.
    stood_in_for,  ///< A complete checkpoint of the step is there, and `on_existing=skip`.
    name_taken,    ///< The same, but that checkpoint is partial or of another step.
  };

  Flight(const Settings& settings, const Environment& environment, Team& team, Reporter& reporter,
         Keeper& keeper);

  /// The first meeting, which a failure of `prepare` reaches too.
  Clearance begin(const std::function<SaveJob()>& prepare);
  /// Runs the caller's writers, and plans the files. If this throws, `abandon` must follow.
  void take_off(StagingBuffer& buffer);
  /// Writes the snapshot as it arrives, and goes to the second meeting. Returns the event.
  Event commit();
  /// After `commit`: deletes what the checkpoint has replaced, and what retention drops.
  void tidy();
  void abandon() noexcept;

  // After `begin`.
  [[nodiscard]] Step step() const { return job_.manifest.step; }
  [[nodiscard]] Path destination() const { return settings_.dir / job_.manifest.folder; }
  [[nodiscard]] bool is_partial() const { return job_.manifest.partial; }
  [[nodiscard]] bool overlaps() const { return job_.overlap; }
  [[nodiscard]] double seconds() const { return environment_.now() - began_; }
  /// Without the time for which an overlapping save has only waited for the trainer.
  [[nodiscard]] double busy_seconds() const { return seconds() - idle_seconds_; }
  /// After `take_off`. Null on a rank that has failed there, and goes on only to keep in step.
  Pipeline* pipeline() { return writer_ ? &writer_->pipeline() : nullptr; }

 private:
  Team::Answers give_orders(const std::vector<Json>& holdings);
  void let_writers_finish();
  void await_trainer();

  const Settings& settings_;
  const Environment& environment_;
  Team& team_;
  Reporter& reporter_;
  Keeper& keeper_;

  SaveJob job_;
  Json orders_;
  Path staged_;
  double began_ = 0;
  double idle_seconds_ = 0;
  std::optional<Keeper::Admission> admission_;  ///< On the main rank.
  std::unique_ptr<CheckpointWriter> writer_;
  std::exception_ptr failure_;  ///< Why there is no writer.
  bool is_published_ = false;   ///< It stays so, even if the other ranks cannot be told.
};

}  // namespace stepkeep
