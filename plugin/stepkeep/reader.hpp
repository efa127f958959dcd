#pragma once

// Reads checkpoints with no model. It takes no lock, writes nothing, and verifies what it returns,
// so it may run beside a trainer. One thread at a time may use a Reader with its Followers, and one
// each Checkpoint.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "stepkeep/checkpoint.hpp"
#include "stepkeep/stateful.hpp"

namespace stepkeep {

struct ReadOptions {
  /// The tensors to return, in this order. Without it, all of them.
  std::optional<std::vector<std::string>> names{};
  /// Which part of an item that is saved per rank or per position. Without it, that is rank 0's,
  /// but weights and items per position that have several parts are refused.
  std::optional<std::int64_t> rank{};
};

/// An open checkpoint. One in a folder stays readable if it is pruned meanwhile.
class Checkpoint {
 public:
  [[nodiscard]] const CheckpointInfo& info() const;

  /// An item's state, with slices joined. `Tensor::read` gives a tensor's values, for as long as
  /// that Tensor lives. Both verify what they return, and throw if it is damaged. Tied tensors have
  /// the same `access`. Throws Error{not_found} for an unknown item or name.
  State read(const std::string& item, const ReadOptions& options = {});

 private:
  friend class Reader;
  struct Files;
  explicit Checkpoint(std::shared_ptr<Files> files) : files_(std::move(files)) {}

  std::shared_ptr<Files> files_;
};

struct FollowOptions {
  /// Also return the checkpoints of later steps than this that are there already.
  std::optional<Step> after{};
  /// How long to wait for each checkpoint. Without it, there is no limit.
  std::optional<double> timeout_seconds{};
};

class RunReader;

/// A run, for reading.
class Reader {
 public:
  /// Waits for the next checkpoint. Empty once the run has finished, or the wait has timed out.
  using Follower = std::function<std::optional<Checkpoint>()>;

  /// `path` is a run folder, one checkpoint, a pointer file, or an s3:// address. It need not exist
  /// yet. Each call looks at it afresh.
  explicit Reader(const std::filesystem::path& path);

  /// As `Checkpointer::set_interrupt`. A Checkpoint keeps the check that it was opened with.
  void set_interrupt(std::function<void()> check);

  /// As `Checkpointer::list`.
  [[nodiscard]] std::vector<CheckpointInfo> list() const;
  /// Never falls back to another checkpoint than the one that is meant.
  [[nodiscard]] Checkpoint open(const Which& which = "latest") const;
  /// Gives each checkpoint that is committed from now on, oldest first, unless it is pruned before
  /// its turn. A run has finished once `on_train_end` has come, other than after a signal or the
  /// deadline.
  ///
  ///     for (auto next = reader.follow(); auto checkpoint = next();) evaluate(*checkpoint);
  [[nodiscard]] Follower follow(const FollowOptions& options = {}) const;

 private:
  std::shared_ptr<RunReader> run_;
};

}  // namespace stepkeep
