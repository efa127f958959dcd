#pragma once

#include <atomic>

#include "base/signal_delay.hpp"
#include "base/signals.hpp"
#include "ranks/step_agreement.hpp"
#include "save/save_record.hpp"

namespace stepkeep {

/// Collects what asks for a save or a stop, apart from the count of steps and epochs, until the
/// loop or the ranks' vote takes it. Safe from any thread, but for the calls that say otherwise.
class RequestBox {
 public:
  RequestBox(SignalDelay& signal_delay, SaveRecord& record)
      : signal_delay_(signal_delay), record_(record) {}

  void ask_for_save() noexcept { record_.ask_for_save(); }
  void ask_for_local_save() { local_save_ = true; }
  void ask_for_automatic_save() { automatic_save_ = true; }
  void ask_to_stop() { is_out_of_time_ = true; }

  /// Clears the requests for saves. A request to stop stays.
  Requests take() {
    return {
        .save = record_.take_wanted_save(),
        .stop = wants_to_stop(),
        .local_save = take(local_save_),
        .automatic_save = take(automatic_save_),
        .save_before_signal = signal_delay_.is_pending() && !has_reported_signal_.exchange(true)};
  }
  [[nodiscard]] bool wants_to_stop() const { return is_out_of_time_ || has_caught_signal(); }
  [[nodiscard]] bool has_caught_signal() const { return signals_ && signals_->received(); }
  /// The delayed signal has been dealt with, and the next is reported again.
  void signal_released() { has_reported_signal_ = false; }

  // While no vote runs.

  /// Forgets an earlier stop, and catches the `signals`.
  void open(const std::vector<std::string>& signals) {
    is_out_of_time_ = has_reported_signal_ = false;
    signals_.emplace(signals);
  }
  void close() { signals_.reset(); }

 private:
  static bool take(std::atomic<bool>& request) { return request && request.exchange(false); }

  SignalDelay& signal_delay_;
  SaveRecord& record_;
  std::optional<SignalWatch> signals_;
  std::atomic<bool> is_out_of_time_ = false;
  std::atomic<bool> local_save_ = false;
  std::atomic<bool> automatic_save_ = false;
  std::atomic<bool> has_reported_signal_ = false;
};

}  // namespace stepkeep
