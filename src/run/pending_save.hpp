#pragma once

#include "ranks/assignments.hpp"
#include "ranks/host_share.hpp"
#include "ranks/replicas.hpp"
#include "run/save_target.hpp"
#include "save/written_files.hpp"

namespace stepkeep {

struct SaveJob {
  Manifest manifest;  ///< Without its identity, lineage, items and files.
  std::vector<CapturedItem> items;
  std::vector<Items::Writer> writers;
  bool is_unfinished = false;  ///< A callback has failed in this step, so no rank saves it.
  bool prune = true;
  bool overlap = false;  ///< The deferred tensors stay unchanged until `end_overlap`.
};

/// The main rank's answer to a rank that wants to save.
struct SaveOrders {
  bool is_unfinished = false;  ///< On some rank.
  /// Ranks have gone ahead with a save that cannot be made so. The main rank asks for another.
  bool is_put_off = false;
  SaveTarget::Place place{};
  std::size_t lanes = 1;
  bool has_writers = false;
  bool wants_outlines = false;
  Assignments assignments{};
  HostShare host_share{};
};

/// What a rank that wants to save tells the main rank.
struct SaveRequest {
  bool is_unfinished = false;
  Holdings holdings{};
  Host host{};
  Samples samples{};                      ///< Until one save has found the replicas equal.
  std::optional<Assignments> presumed{};  ///< Those by which it has already taken its snapshot.
};

/// What a committed save leaves for the next. All ranks have one, or none has.
struct LastSave {
  Holdings holdings{};
  SaveOrders orders{};
  // On the main rank.
  std::string layout{};  ///< A digest of all ranks' slices.
  SliceIndexes slice_indexes{};
};

inline constexpr std::string_view why_unfinished = "a callback has failed in this step";
inline constexpr std::string_view why_put_off =
    "a callback has failed on some rank, or the ranks' shares have changed; another save follows";

/// One rank's side of one save: get orders, take the snapshot, write the files, and report them to
/// the main rank, which publishes.
///
/// In a periodic save, a rank that holds what it held last time presumes the same orders. It takes
/// its snapshot at once, and meets the others in the background.
class PendingSave {
 public:
  PendingSave(RunContext& run, std::shared_ptr<SaveTarget> target, std::optional<LastSave> last)
      : run_(run), target_(std::move(target)), last_(std::move(last)) {}

  /// If `prepare` throws on any rank, this throws on all, or `commit` does.
  const SaveOrders& begin(const std::function<SaveJob()>& prepare, bool is_periodic);
  /// Runs the caller's writers, and plans the files. If this throws, the target must be abandoned.
  /// A save that `streams` takes little of the buffer, and stalls until it is written.
  void plan(StagingBuffer& buffer, bool streams = false);
  /// In the background: writes the snapshot as it arrives, and has it published. Returns the event,
  /// which is `skipped` if the save is put off.
  Event commit();
  // After a commit.
  LastSave take_record() { return std::move(record_); }
  /// Where the checkpoint holds NaN or infinity, or an empty string.
  [[nodiscard]] const std::string& unhealthy() const { return unhealthy_; }

  // After `begin`.
  [[nodiscard]] const SaveJob& job() const { return job_; }
  [[nodiscard]] Step step() const { return job_.manifest.step; }
  [[nodiscard]] Path destination() const { return target_->root() / destination_; }
  /// Without the time for which an overlapping save has only waited for the trainer.
  [[nodiscard]] double busy_seconds() const { return seconds() - idle_seconds_; }
  /// After `plan`. Null on a rank that has failed there, and goes on only to keep in step.
  Pipeline* pipeline() { return writer_ ? &writer_->pipeline() : nullptr; }

 private:
  [[nodiscard]] double seconds() const { return run_.environment.now() - began_; }
  void prepare_request(const std::function<SaveJob()>& prepare);
  void meet(const std::exception_ptr& failure);
  std::vector<SaveOrders> give_orders(std::vector<SaveRequest> requests);
  Contribution write();
  void await_trainer();

  RunContext& run_;
  std::shared_ptr<SaveTarget> target_;

  std::optional<LastSave> last_;
  LastSave record_;
  SaveJob job_;
  Round meeting_{"a save"};
  SaveRequest request_;
  SaveOrders orders_;
  double began_ = 0;
  double idle_seconds_ = 0;
  std::string destination_;  ///< As far as it is known at `begin`.
  std::optional<WrittenFiles> written_files_;
  std::unique_ptr<CheckpointWriter> writer_;
  std::string unhealthy_;
  std::exception_ptr failure_;  ///< Why there is no writer.
};

}  // namespace stepkeep
