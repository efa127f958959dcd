#pragma once

// Reads checkpoints with no model. It takes no lock, writes nothing, and verifies what it returns,
// so it may run beside a trainer. A Reader and its Followers are for one thread at a time. So is
// each Checkpoint, but that may be another thread. A forked child may go on with all of them,
// unless another thread was in one of their calls at the fork.

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "stepkeep/checkpoint.hpp"
#include "stepkeep/stateful.hpp"

namespace stepkeep {

struct ReadOptions {
  /// The tensors to return, in this order. Without it, all of them.
  std::optional<std::vector<std::string>> names{};
  /// Whose state to read, or which position's of an item that is saved per position. Unset means
  /// rank 0's. It is required if there are several parts and the item is a model or per position.
  std::optional<std::int64_t> rank{};
  /// Whether to return the JSON value too. Turn it off to read many tensors one by one, as the
  /// value may have a member for each.
  bool with_value = true;
};

/// An open checkpoint. One in a folder stays readable if the trainer prunes it meanwhile. That
/// holds for as many files as a quarter of `ulimit -n`, and not on NFS if another host prunes.
/// Otherwise, and in a bucket, reading it then throws Error{not_found}.
class Checkpoint {
 public:
  [[nodiscard]] const CheckpointInfo& info() const;

  /// Returns an item's JSON value and tensors. Sharded tensors are whole, whatever number of ranks
  /// saved them. Get a tensor's bytes with `Tensor::read`, in any ranges, so that it need not fit
  /// into memory. That works for as long as the Tensor lives. Tied tensors have the same `access`.
  ///
  /// Both calls verify what they return, and throw if it is damaged. Throws Error{not_found} for an
  /// unknown item or name.
  State read(const std::string& item, const ReadOptions& options = {});

  /// Copies whole `tensors`, which `read` has returned, to their places in host memory. From a
  /// folder, that takes several threads, and asks the system for huge pages in large places.
  void read_into(std::span<const Tensor> tensors, std::span<void* const> places);

 private:
  friend class Reader;
  struct Files;
  explicit Checkpoint(std::shared_ptr<Files> files) : files_(std::move(files)) {}

  std::shared_ptr<Files> files_;
};

struct FollowOptions {
  /// Start with the existing checkpoints whose step is greater than this, as a restarted evaluator
  /// would. Unset gives only those that are committed after the call.
  std::optional<Step> after{};
  /// How long to wait for each checkpoint. Unset means no limit. Set it if the trainer calls no
  /// hooks, or its file system has no locks, as the end of the run is then not recorded.
  std::optional<double> timeout_seconds{};
};

class RunReader;

/// Reads a run's checkpoints, for evaluation, analysis or conversion.
///
///     const stepkeep::Reader run("runs/lm");
///     auto bias = run.open("best").read("model", {.names = {{"fc.bias"}}}).tensors[0];
///     std::vector<std::byte> bytes(bias.bytes());
///     bias.read(0, bytes);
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
  /// Opens one checkpoint. Unlike a resume, it never falls back past a damaged one. Throws
  /// Error{not_found} if there is no such checkpoint.
  [[nodiscard]] Checkpoint open(const Which& which = "latest") const;
  /// Gives each checkpoint that is committed from now on, oldest first, unless it is pruned before
  /// its turn. From a mirror that has fallen behind, the steps may come out of order.
  ///
  ///     for (auto next = reader.follow(); auto checkpoint = next();) evaluate(*checkpoint);
  ///
  /// For a checkpoint whose manifest is damaged, or a last one that is gone, the Follower throws
  /// once. The next call goes on after it.
  ///
  /// It ends when the trainer reaches `on_train_end`, unless a signal or `stop_after_seconds`
  /// stopped it. So it waits through a preemption or a crash.
  [[nodiscard]] Follower follow(const FollowOptions& options = {}) const;

 private:
  std::shared_ptr<RunReader> run_;
};

}  // namespace stepkeep
