// The public calls. Each lets one part work, and then hands the caller its events and failures.

#include "stepkeep/checkpointer.hpp"

#include <type_traits>

#include "base/fail.hpp"
#include "items/assets.hpp"
#include "run/training_loop.hpp"
#include "settings/validate.hpp"
#include "store/checkpoint/checkpoint_reader.hpp"

namespace stepkeep {
namespace {

Environment with_files(Environment environment, FileSystem& files) {
  environment.disk = Disk(files);
  return environment;
}

}  // namespace

/// Owns the parts, and gives each those that it needs.
class Checkpointer::Run {
 public:
  Run(const Settings& given, Environment outside)
      : rehearsal(given.dir),
        settings(rehearsal.steer(overridden_and_validated(given))),
        routed_files(route_addresses(outside.disk.file_system(), outside.open_bucket,
                                     bucket_patience(settings))),
        environment(with_files(std::move(outside), *routed_files)) {
    state.automatic_schedule.add_steps(rehearsal.steps_to_save());
    if (const auto overrides = overrides_from_outside(); !overrides.empty())
      reporter.post({.message = cat("STEPKEEP_SET overrides the program's settings: ", overrides)});
  }

  [[nodiscard]] bool is_forked_copy() const {
    return saves.queue.is_forked_copy() || repository.is_forked_copy() || ranks.is_forked_copy();
  }

  Rehearsal rehearsal;  ///< First, as it steers the settings.
  const Settings settings;
  const std::unique_ptr<FileSystem> routed_files;
  const Environment environment;
  Reporter reporter{settings.quiet};
  Interrupt interrupt;
  SignalDelay signal_delay;
  Coordinator ranks{settings, interrupt.check};
  Items items;
  Annotations annotations;
  LoopState state{settings};

  Repository repository{settings, environment, reporter.inbox(), interrupt,
                        [this] { reporter.fail_later(-1, settings.dir); }};
  HistoryWriter history{repository, settings, reporter.inbox()};
  Saves saves{settings, environment, repository, history, ranks, reporter, interrupt, signal_delay};
  IntervalExports exports{settings, environment, repository, ranks, reporter, saves};
  StepSaver saver{settings, environment, ranks, reporter, history,
                  items,    annotations, state, saves,    exports};
  StateLoader loader{settings, environment, repository, history,   ranks, reporter, interrupt,
                     items,    annotations, state,      rehearsal, saves, saver};
  TrainingLoop loop{settings,     environment, repository, history,   ranks, reporter, interrupt,
                    signal_delay, items,       state,      rehearsal, saves, saver,    loader};
};

namespace {

enum class Failures : std::uint8_t { leave, hand_over };

void hand_over_news(Reporter& reporter, Failures failures) {
  if (!reporter.has_news()) return;
  reporter.deliver();
  if (failures == Failures::leave) return;
  if (const auto failure = reporter.take_failure()) {
    best_effort([&] { reporter.deliver(); });  // Its event may have come in meanwhile.
    std::rethrow_exception(failure);
  }
}

template <Failures Rule = Failures::hand_over, class Run, class Work>
auto reporting(Run& run, const Work& work) {
  if (run.is_forked_copy()) {
    fail(ErrorCode::invalid_use, "a forked process cannot use its parent's Checkpointer");
  }
  const auto work_or_report = [&] {
    try {
      return work();
    } catch (...) {
      best_effort([&] { run.reporter.deliver(); });
      throw;
    }
  };
  if constexpr (std::is_void_v<decltype(work())>) {
    work_or_report();
    hand_over_news(run.reporter, Rule);
  } else {
    auto result = work_or_report();
    hand_over_news(run.reporter, Rule);
    return result;
  }
}

/// Refuses now what the manifest could not hold later.
Json storable(std::string_view what, Json value) {
  with_context(what, ErrorCode::unsupported,
               [&] { dump_json(boost::json::object{{"in the manifest", value}}); });
  return value;
}

}  // namespace

Checkpointer::Checkpointer(Settings settings) : Checkpointer(std::move(settings), {}) {}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is public
Checkpointer::Checkpointer(Settings settings, const Environment& environment)
    : run_(std::make_unique<Run>(settings, environment)) {}

Checkpointer::Checkpointer(Checkpointer&& other) noexcept = default;

Checkpointer& Checkpointer::operator=(Checkpointer&& other) noexcept {
  Checkpointer replaced(std::move(other));
  run_.swap(replaced.run_);
  return *this;
}

Checkpointer::~Checkpointer() {
  if (!run_) return;
  if (run_->is_forked_copy()) {
    // Its threads, its lock and its half-written files are the parent's.
    [[maybe_unused]] const auto* abandoned = run_.release();
    return;
  }
  // No listener is called: what it refers to may be gone by now. A failure is never kept quiet.
  best_effort([&] { run_->loop.release("has destroyed its Checkpointer"); });
  best_effort([&] { run_->reporter.print_remaining(); });
}

void Checkpointer::join(World world) {
  reporting<Failures::leave>(*run_, [&] {
    run_->state.require_not_training("join must come before on_train_begin");
    run_->saves.release(true);
    run_->repository.unlock();
    run_->ranks.join(std::move(world));
    run_->reporter.set_quiet(run_->settings.quiet || !run_->ranks.is_main());
  });
}

void Checkpointer::track(const std::string& name, std::shared_ptr<Stateful> item,
                         std::optional<Sharing> sharing) try {
  run_->items.add(name, std::move(item), sharing, scope_of(run_->settings), run_->ranks.threads());
  run_->ranks.note_refusal(nullptr);
} catch (const Error&) {
  run_->ranks.note_refusal(std::current_exception());
  throw;
}

void Checkpointer::track_files(const std::string& name, const std::filesystem::path& source) {
  track_writer(name, asset_copier(run_->environment.disk, name, source, run_->settings.dir));
}

void Checkpointer::track_writer(const std::string& name, FileWriter writer, Sharing sharing) {
  run_->items.add_writer(name, std::move(writer), sharing);
}

void Checkpointer::pin_contract(Json contract) {
  run_->annotations.contract = storable("the contract", std::move(contract));
}

void Checkpointer::set_metadata(Json metadata) {
  run_->annotations.metadata = storable("the metadata", std::move(metadata));
}

void Checkpointer::set_progress(Json progress) {
  run_->annotations.progress = storable("the progress record", std::move(progress));
}

void Checkpointer::add_listener(Listener listener) {
  if (!listener) fail(ErrorCode::invalid_use, "the listener is null");
  run_->reporter.add_listener(std::move(listener));
}

void Checkpointer::set_interrupt(std::function<void()> check) {
  if (!check) fail(ErrorCode::invalid_use, "the interrupt's check is null");
  run_->interrupt.check = std::move(check);
}

void Checkpointer::set_runtime_handler(int signal) { run_->signal_delay.allow_handler(signal); }

Start Checkpointer::on_train_begin() {
  return reporting<Failures::leave>(*run_, [&] { return run_->loop.train_begin(); });
}

void Checkpointer::on_before_optimizer_step() {
  // A failure thrown here would cost the caller a half-done step. It waits for `on_step_end`.
  reporting<Failures::leave>(*run_, [&] { run_->loop.before_optimizer_step(); });
}

Control Checkpointer::on_step_end(Step step) {
  return reporting(*run_, [&] { return run_->loop.step_end(step); });
}

Control Checkpointer::on_evaluation(Step step, const Metrics& metrics) {
  return reporting(*run_, [&] { return run_->loop.evaluation(step, metrics); });
}

Control Checkpointer::on_epoch_end() {
  return reporting(*run_, [&] { return run_->loop.epoch_end(); });
}

Control Checkpointer::poll() {
  return reporting(*run_, [&] { return run_->loop.poll(); });
}

void Checkpointer::on_train_end() {
  reporting(*run_, [&] { run_->loop.train_end(); });
}

void Checkpointer::on_exit() {
  reporting(*run_, [&] { run_->loop.exit(); });
}

void Checkpointer::on_failure() noexcept {
  best_effort([&] { reporting<Failures::leave>(*run_, [&] { run_->loop.failure(); }); });
}

void Checkpointer::hold_saves() { run_->loop.hold_saves(); }

Control Checkpointer::release_saves(bool failed, bool stopped) {
  // A failure in the background waits for a hook between updates.
  const auto release = [&] { return run_->loop.release_saves(failed, stopped); };
  return run_->state.is(Phase::updating) || failed ? reporting<Failures::leave>(*run_, release)
                                                   : reporting(*run_, release);
}

const Start& Checkpointer::last_restore() const { return run_->loader.last_restore(); }

std::filesystem::path Checkpointer::save(Step step, const SaveOptions& options) {
  return reporting(*run_, [&] { return run_->loop.save(step, options); });
}

void Checkpointer::request_save() noexcept { run_->loop.request_save(); }

void Checkpointer::wait() {
  reporting(*run_, [&] { run_->saves.queue.wait_noncollective(); });
}

Start Checkpointer::restore(const Which& which, const RestoreOptions& options) {
  return reporting<Failures::leave>(*run_,
                                    [&] { return run_->loader.restore(which.text, options); });
}

Start Checkpointer::rollback(const Which& which) {
  return reporting<Failures::leave>(*run_, [&] { return run_->loader.rollback(which.text); });
}

LoadReport Checkpointer::load_weights(const Which& source, const LoadOptions& options) {
  return reporting<Failures::leave>(
      *run_, [&] { return run_->loader.load_weights(source.text, options); });
}

std::filesystem::path Checkpointer::export_weights(const ExportOptions& options) {
  return reporting<Failures::leave>(*run_, [&] { return run_->saver.export_weights(options); });
}

bool Checkpointer::has_checkpoints() {
  return reporting<Failures::leave>(*run_, [&] {
    run_->saves.queue.wait();
    auto& repository = run_->repository;
    return run_->ranks.broadcast({"has_checkpoints"}, [&] {
      // Whether a folder that has checkpoints fits the mirror is for the start to judge.
      return !repository.view_home().catalog().is_empty() ||
             !repository.view().catalog().is_empty();
    });
  });
}

std::vector<CheckpointInfo> Checkpointer::list() const {
  return run_->repository.view_home().describe();
}

void Checkpointer::verify(const Which& which) const {
  const auto entry = run_->repository.view_home().find(which.text).entry();
  if (!run_->annotations.contract.is_null())
    require_contract(entry, {.pinned = run_->annotations.contract}, run_->settings.accept_changes);
  verify_checkpoint(run_->environment.disk, entry, run_->ranks.threads(),
                    run_->interrupt.while_reading());
}

}  // namespace stepkeep
