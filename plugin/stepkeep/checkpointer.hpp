#pragma once

#include <concepts>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "stepkeep/callback.hpp"
#include "stepkeep/checkpoint.hpp"
#include "stepkeep/error.hpp"
#include "stepkeep/event.hpp"
#include "stepkeep/settings.hpp"
#include "stepkeep/stateful.hpp"
#include "stepkeep/value.hpp"
#include "stepkeep/world.hpp"

namespace stepkeep {

struct Environment;

/// Writes files of its own into `folder`, which is about to become a checkpoint.
using FileWriter = std::function<void(const std::filesystem::path& folder)>;

/// Saves and restores the tracked state of one training run.
///
/// One thread at a time may call it; `request_save` alone is safe from any thread. Failures are
/// thrown as `Error`. A failure in the background is thrown by the next `save`, `wait`, `poll` or
/// hook between updates, after that call has done its own work.
class Checkpointer final : public Callback {
 public:
  /// Checks the settings and touches nothing on disk. The run folder is created and locked by the
  /// first call that writes, so a Checkpointer that only reads can work beside a live run.
  explicit Checkpointer(Settings settings);
  /// For stepkeep's own tests, which replace the file system and the clock.
  Checkpointer(Settings settings, const Environment& environment);
  /// Finishes a save in flight. It starts none: the final save belongs to `on_train_end`.
  /// It calls no listener, and prints a failure that nobody has been told of.
  ~Checkpointer() override;
  Checkpointer(Checkpointer&& other) noexcept;
  Checkpointer& operator=(Checkpointer&& other) noexcept;

  /// Makes this one of several ranks, before training begins. From then on, every rank makes the
  /// same calls in the same order, apart from `poll`, `request_save`, `wait`, `list` and `verify`.
  void join(World world);

  // What to save. A name is made of letters, digits, '_' and '-'.

  /// Tracks an item, and refuses by name any tensor that cannot be stored. `sharing` overrides the
  /// item's own.
  void track(const std::string& name, std::shared_ptr<Stateful> item,
             std::optional<Sharing> sharing = {});
  /// Tracks a `Stateful` or a plain `Value`, which must outlive every later save and restore.
  template <class T>
    requires(!std::convertible_to<T&, std::shared_ptr<Stateful>>)
  void track(const std::string& name, T& item, std::optional<Sharing> sharing = {}) {
    if constexpr (std::derived_from<T, Stateful>) {
      track(name, std::shared_ptr<Stateful>(&item, [](Stateful*) {}), sharing);
    } else {
      track(name, std::make_shared<Value<T>>(item), sharing);
    }
  }
  /// Copies a file, or a folder's contents, into `assets/<name>/` at every save. A restore leaves
  /// `source` alone: read the copy under `Start::path`. This name may also be a relative path.
  void track_files(const std::string& name, const std::filesystem::path& source);
  /// Calls `writer` in every save, on the caller's thread. Its files are hashed, synced and
  /// published with the rest once it has returned. Of the ranks that share it, the first runs it.
  void track_writer(const std::string& name, FileWriter writer,
                    Sharing sharing = Sharing::replicated);

  /// Sets the value that must be equal on resume.
  void pin_contract(Json contract);
  /// Sets facts about the run, which are recorded and never compared.
  void set_metadata(Json metadata);
  /// Sets the loop's own record of where it stands, which a restore returns.
  void set_progress(Json progress);
  void add_listener(Listener listener);
  /// Has `check` called on the caller's thread about every 50 ms while a call waits for a save or
  /// for other ranks, or verifies a checkpoint. If it throws, so does that call, and the save goes
  /// on by itself.
  void set_interrupt(std::function<void()> check);

  // The hooks.

  /// Locks the run folder and resumes as the settings say, unless `restore` or `rollback` has
  /// already chosen the checkpoint.
  Start on_train_begin() override;
  void on_before_optimizer_step() override;
  Control on_step_end(Step step) override;
  /// Records the metrics of `step`, and saves that step if `keep_best` would keep it.
  Control on_evaluation(Step step, const Metrics& metrics) override;
  Control on_epoch_end() override;
  /// Saves the final step unless it is saved, exports, waits for that and for the mirror, and
  /// unlocks the run folder.
  void on_train_end() override;
  /// Finishes a save in flight, starts none, and unlocks the run folder.
  void on_failure() noexcept override;
  /// Acts on signals, time and requests between two steps, as in a long evaluation.
  Control poll() override;

  // For a dispatcher of callbacks, such as `CallbackList`.

  /// Until `release_saves`, the hooks only take note: they neither save nor answer "stop".
  void hold_saves();
  /// Does what the hooks since `hold_saves` have left undone. `failed` says that another callback
  /// has thrown, so that the step is not to be saved, and `stopped` that one has answered "stop".
  Control release_saves(bool failed, bool stopped);

  // Explicit calls.

  /// Saves the live state as `step` and returns the checkpoint's path. The state may change once
  /// this returns; the checkpoint is durable once `wait` does.
  std::filesystem::path save(Step step, const SaveOptions& options = {});
  /// Asks for a save at the next hook that falls between two updates.
  void request_save() noexcept;
  /// Returns when everything begun so far is on stable storage. It does not wait for the mirror.
  void wait();

  /// Verifies a checkpoint, checks it against the contract and the live state, and only then loads
  /// it. In mid-run the final save comes first. After loading anything but the newest checkpoint,
  /// saving is refused: `rollback` is the way to train on from an older one.
  Start restore(const Which& which = "latest", const RestoreOptions& options = {});
  /// Restores a checkpoint of this run and sets every newer one aside, for good.
  Start rollback(const Which& which);
  /// Loads one item's tensors from a checkpoint, a safetensors file or index, or a folder that
  /// holds one. The step stays as it is. In mid-run the final save comes first.
  LoadReport load_weights(const Which& source, const LoadOptions& options = {});
  /// Publishes the live weights by themselves under `exports/`, and returns the folder. Slices are
  /// joined from the checkpoint of the current step, which is saved if need be.
  std::filesystem::path export_weights(const ExportOptions& options = {});

  /// The run's committed checkpoints, oldest first, followed by those set aside.
  [[nodiscard]] std::vector<CheckpointInfo> list() const;
  /// Checks every byte of a checkpoint, and its contract if one is pinned. Throws what is wrong.
  void verify(const Which& which = "latest") const;

 private:
  friend CallbackList;
  /// What the last restore has returned.
  [[nodiscard]] const Start& last_restore() const;

  class Run;
  std::unique_ptr<Run> run_;
};

}  // namespace stepkeep
