#pragma once

#include "run/local_target.hpp"
#include "run/pending_save.hpp"

namespace stepkeep {

/// One rank's saves to the fast tier. The nodes keep the last that is whole, and the one under way.
/// One thread at a time may use it.
class LocalSaves {
 public:
  /// A collective call, as `begin` and `finish` are.
  explicit LocalSaves(RunContext& run) : run_(run), tier_(run) {}

  LocalTier& tier() { return tier_; }
  /// From now on, saves belong to this series, of which only the main rank knows. `resumed` names
  /// the one save that stays until then, or is empty.
  void follow(LocalSeries series, std::string resumed);

  /// A save that has begun and is planned. Null if it is not made.
  std::shared_ptr<PendingSave> begin(const std::function<SaveJob()>& prepare,
                                     StagingBuffer* buffer);
  /// In the background. A failure is a warning, unless it is a rank's.
  void finish(PendingSave& save) noexcept;
  /// From any thread: makes `finish` wait no longer for the other ranks. No save may follow.
  void cancel() { cancelled_.request_stop(); }

 private:
  void report_skipped(Step step);
  /// Reports the current exception, and frees what the save has taken.
  void give_up(Step step);

  RunContext& run_;
  LocalTier tier_;
  LocalSeries series_;
  std::string kept_;  ///< The last save that is whole.
  std::shared_ptr<LocalTarget> target_;
  std::optional<LastSave> last_save_;
  /// A small one, for while a save to the home has the snapshot's memory.
  StagingBuffer spare_buffer_;
  bool is_failing_ = false;
  std::stop_source cancelled_;
};

}  // namespace stepkeep
