#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "stepkeep/event.hpp"
#include "stepkeep/json.hpp"
#include "stepkeep/settings.hpp"
#include "stepkeep/stateful.hpp"

namespace stepkeep {

using Metrics = std::map<std::string, double>;

/// Where training stands after a start or a restore.
struct Start {
  Step step = 0;                 ///< The next update is `step + 1`.
  std::int64_t epoch = 0;        ///< The count of completed epochs.
  std::filesystem::path path{};  ///< The checkpoint restored. Empty on a fresh start.
  Json progress{};               ///< What `set_progress` had been given at that save.
  Json metadata{};               ///< What `set_metadata` had been given at that save.
  /// The items of each rank's own that were not restored, because the count of ranks has changed.
  std::vector<std::string> left_behind{};
  Metrics metrics{};  ///< Those of `step`, also if they were reported after its save.
};

/// A callback's answer to the loop.
struct Control {
  bool stop = false;  ///< Leave the loop now, and call `on_train_end`.
};

/// What a training loop tells its plugins. Every hook does nothing unless it is overridden.
class Callback {
 public:
  virtual ~Callback() = default;

  /// Once, after everything is built and before the first batch is drawn.
  virtual Start on_train_begin() { return {}; }
  /// After the backward pass, before the optimizer changes anything. With `mode=overlap`, nothing
  /// may change parameters or optimizer state between `on_step_end` and this.
  virtual void on_before_optimizer_step() {}
  /// After the optimizer and scheduler calls of `step`. Reporting the same step again, as a loop
  /// over micro-batches does, says that the next update is under way.
  virtual Control on_step_end(Step /*step*/) { return {}; }
  /// With the metrics of the weights of `step`, before or after that step's `on_step_end`.
  virtual Control on_evaluation(Step /*step*/, const Metrics& /*metrics*/) { return {}; }
  /// After an epoch's evaluation and any scheduler call.
  virtual Control on_epoch_end() { return {}; }
  /// Now and then in a long pause between two steps, such as an evaluation.
  virtual Control poll() { return {}; }
  /// After the loop, whether it finished or was told to stop.
  virtual void on_train_end() {}
  /// In place of `on_train_end`, when the loop has thrown.
  virtual void on_failure() noexcept {}

  // These three are for a callback in a `CallbackList` that has a Checkpointer. The last two run
  // inside a call of that Checkpointer, and so may call nothing of it but `request_save`.

  /// The callback's own state, which is saved and restored as any item is. Asked once, by `add`.
  virtual NamedItem checkpoint_state() { return {}; }
  /// After a resume, a `restore` or a `rollback`, when all state is in place.
  virtual void on_restore(const Start& /*start*/) {}
  /// When a checkpoint is on stable storage, which may be some steps after its own.
  virtual void on_commit(const Event& /*commit*/) {}

 protected:
  Callback() = default;
  Callback(const Callback&) = default;
  Callback& operator=(const Callback&) = default;
};

class Checkpointer;

/// Calls several callbacks as one, in the order they were added, and answers "stop" if any does.
///
/// A Checkpointer among them saves only when all the others have returned, wherever it stands, and
/// does not save a step in which one of them has thrown. It takes another's "stop" as it does a
/// signal: `on_train_end` saves the step, and exports nothing before `total_steps`.
///
/// If one throws, the others still hear of every hook but `on_train_begin`, and then the first
/// failure is thrown.
class CallbackList final : public Callback {
 public:
  /// `callback` must outlive the list, and every save and restore of its state.
  void add(Callback& callback);

  /// Callbacks with state begin first, so that a resume replaces whatever they set up. State from
  /// an earlier `restore` is put back afterwards. Returns the first `Start` that is not fresh.
  Start on_train_begin() override;
  void on_before_optimizer_step() override;
  Control on_step_end(Step step) override;
  Control on_evaluation(Step step, const Metrics& metrics) override;
  Control on_epoch_end() override;
  Control poll() override;
  /// Callbacks with state end last, so that the final checkpoint holds their state of its step.
  void on_train_end() override;
  void on_failure() noexcept override;

 private:
  struct Member {
    Callback* callback;
    NamedItem state;
    std::vector<Checkpointer*> connected{};
    bool is_restored = false;  ///< Since the last `on_train_begin` or `on_train_end`.
  };

  /// With the members of nested lists in the place of those lists.
  [[nodiscard]] std::vector<std::shared_ptr<Member>> all_members() const;
  void connect();
  template <class Hook>
  Control dispatch(const Hook& hook);

  std::vector<std::shared_ptr<Member>> members_;  ///< Listeners hold them weakly.
};

}  // namespace stepkeep
