#pragma once

#include "base/signals.hpp"
#include "policy/metric_watch.hpp"
#include "policy/overhead.hpp"
#include "ranks/step_agreement.hpp"
#include "run/restorer.hpp"

namespace stepkeep {

/// The Checkpointer's hooks. Each moves the LoopState on, and then saves or stops if that is due.
class TrainingLoop {
 public:
  TrainingLoop(RunContext& run, SaveEngine& engine, StepSaver& saver, Restorer& restorer);

  Start train_begin();
  void before_optimizer_step();
  Control step_end(Step step);
  Control evaluation(Step step, const Metrics& metrics);
  Control epoch_end();
  Control poll();
  void train_end();
  void exit();
  void failure();
  void hold_saves() { is_holding_saves_ = true; }
  Control release_saves(bool failed, bool stopped);
  Path save(Step step, const SaveOptions& options);
  /// From any thread.
  void request_save() noexcept { run_.save_requested = true; }
  /// Finishes what is under way, and lets go of the folder and the ranks. See `Coordinator::leave`.
  void release(std::string_view reason);

 private:
  using Occasion = StepSaver::Occasion;

  /// What the hooks have seen since `train_begin`.
  struct Seen {
    int new_steps = 0;              ///< Counted up to 2.
    bool saves_every_step = false;  ///< In a rehearsal.
    bool ends_first_epoch = false;  ///< In a rehearsal, until the update under way has ended.
    bool optimizer_hook = false;
    bool stop = false;            ///< By a signal or the deadline, with its step saved.
    bool is_in_step_end = false;  ///< The last hook was `step_end`.
    /// The step whose `step_end` has answered "stop". Loops may ignore the other hooks' answers.
    std::optional<Step> told_to_stop{};
    std::optional<Step> automatic_step{};  ///< Saved last, and only automatically.
    bool callback_stop = false;
  };

  void weights_reach(Step step);
  void report_warnings(Stage stage);
  void prepare_first_save();
  /// For a Checkpointer that only evaluates. Returns whether the run has a checkpoint of `step`.
  bool record_for_saved_step(Step step, const Metrics& metrics);
  void take_metrics(Step step, const Metrics& metrics);
  [[nodiscard]] bool wants_to_stop() const {
    return out_of_time_ || (signals_ && signals_->received());
  }
  Requests take_requests();
  /// Saves if that is due, and stops if that is wanted. Several ranks go by `agreed`.
  Control act(Requests agreed);
  void watch_the_clocks();
  void save_if_due();
  void save_to_home(Occasion occasion, bool is_automatic);
  /// Whether the program's own triggers can count on a save of `step`.
  [[nodiscard]] bool has_lasting_save(Step step) const {
    return engine_.has_saved(step) && seen_.automatic_step != step;
  }
  void save_and_release_signal();
  void report_before_signal();
  void rehearse_first_epoch_end();
  [[noreturn]] void end_rehearsal();
  void watch_the_deadline();
  void warn_of_missing_metric();
  /// The ranks' first round at the end. Until all are there, one may need this rank's vote.
  void meet_at_the_end(std::stop_token stop = {});
  /// The rest of `train_end`.
  void end_together();
  void close_after_failed_end();
  void finish();
  /// For weights that no save has looked at.
  void require_healthy_weights();
  void close(std::string_view reason);

  RunContext& run_;
  LoopState& state_ = run_.state;
  const Settings& settings_ = run_.settings;
  SaveEngine& engine_;
  StepSaver& saver_;
  Restorer& restorer_;

  Seen seen_;
  MetricWatch metric_watch_{settings_};
  std::optional<Deadline> deadline_;
  std::optional<OverheadBudget> overhead_;  ///< On the main rank.
  double guessed_save_seconds_ = 0;
  bool is_holding_saves_ = false;
  std::optional<Requests> held_back_;  ///< What a hook would have acted on, but for `hold_saves`.

  // The agreement's thread reads these.
  std::optional<SignalWatch> signals_;
  std::atomic<bool> out_of_time_ = false;
  std::atomic<bool> local_save_requested_ = false;
  std::atomic<bool> automatic_save_requested_ = false;
  std::atomic<bool> has_reported_signal_ = false;  ///< The one that is being delayed.
  std::optional<StepAgreement> agreement_;         ///< While several ranks train.
};

}  // namespace stepkeep
