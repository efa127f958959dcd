#pragma once

#include "base/interrupt.hpp"
#include "base/parallel.hpp"
#include "base/reporter.hpp"
#include "base/signal_delay.hpp"
#include "base/stopwatch.hpp"
#include "io/environment.hpp"
#include "ranks/coordinator.hpp"
#include "run/loop_state.hpp"
#include "run/rehearsal.hpp"
#include "settings/validate.hpp"
#include "store/home_tier.hpp"

namespace stepkeep {

/// What the parts of one Checkpointer share. Other threads than the trainer's use only the first
/// group of members.
struct RunContext {
  RunContext(const Settings& given, Environment outside)
      : rehearsal(given.dir),
        settings(rehearsal.steer(overridden_and_validated(given))),
        routed_files(route_addresses(outside.disk.file_system(), outside.open_bucket,
                                     bucket_patience(settings))),
        environment{Disk(*routed_files), std::move(outside.now), std::move(outside.open_bucket)} {
    state.automatic_schedule.add_steps(rehearsal.steps_to_save());
    if (const auto overrides = overrides_from_outside(); !overrides.empty()) {
      reporter.post({.message = cat("STEPKEEP_SET overrides the program's settings: ", overrides)});
    }
  }

  Rehearsal rehearsal;  ///< The trainer's alone. It is first, as it steers the settings.
  const Settings settings;
  const std::unique_ptr<FileSystem> routed_files;
  const Environment environment;
  const Disk disk = environment.disk;
  Reporter reporter{settings.quiet};
  Interrupt interrupt;
  SignalDelay signal_delay;
  Coordinator ranks{settings, interrupt.check};
  std::atomic<bool> save_requested = false;
  std::atomic<bool> replicas_agree = false;  ///< A save has compared them.
  Stopwatch waiting;                         ///< Runs while training waits for a save.

  Items items;
  LoopState state{settings};
  Json contract;
  Json metadata;
  Json progress;
  HostShare host_share;  ///< Known from the start of training, or the first save.

  [[nodiscard]] std::size_t threads() const { return thread_count(settings.threads, host_share); }
  /// That of the settings, unless a call has its own.
  [[nodiscard]] Scope scope(const std::optional<std::vector<std::string>>& skip = {},
                            std::optional<bool> trainable_only = {}) const {
    return {skip.value_or(settings.skip), trainable_only.value_or(settings.trainable_only)};
  }
  void warn(const Entry& about, std::string message) {
    reporter.post({.step = about.step(), .path = about.path, .message = std::move(message)});
  }
  void report_skipped(Step step, std::string reason) {
    reporter.post({.kind = Event::Kind::skipped, .step = step, .message = std::move(reason)});
  }
};

}  // namespace stepkeep
