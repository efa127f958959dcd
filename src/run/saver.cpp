#include "run/saver.hpp"

#include <algorithm>

#include "fail.hpp"
#include "format/names.hpp"
#include "policy/contract.hpp"
#include "policy/retention.hpp"
#include "settings/validate.hpp"
#include "transfer/checkpoint_reader.hpp"
#include "transfer/parallel.hpp"

namespace stepkeep {

/// A save between its snapshot and its commit.
struct Saver::Flight {
  Step step;
  Path staged;
  Path destination;
  Landing landing;
  bool prune;
  double began;
  std::unique_ptr<CheckpointWriter> writer{};
};

Saver::Saver(const Settings& settings, const Environment& environment, Reporter& reporter,
             const Interrupt& interrupt)
    : settings_(settings),
      environment_(environment),
      reporter_(reporter),
      interrupt_(interrupt),
      rules_(retention_of(settings)) {}

RunWriter& Saver::folder() {
  wait();
  if (!folder_) {
    folder_ = std::make_unique<RunWriter>(environment_.disk, settings_.dir, settings_.commit,
                                          RunWriter::Purpose::train, reporter_.inbox());
    if (folder_->mode() == CommitMode::marker && settings_.on_existing == OnExisting::replace) {
      folder_.reset();
      fail(ErrorCode::invalid_setting, "on_existing=replace needs to rename folders, which the ",
           "file system of ", settings_.dir, " cannot do");
    }
    owner_.emplace();
  } else {
    folder_->refresh();
  }
  return *folder_;
}

StagingBuffer& Saver::buffer() {
  wait();
  return buffer_ ? *buffer_ : buffer_.emplace();
}

void Saver::warm_up(std::vector<CapturedItem> items) {
  const auto need = staging_need(std::move(items), settings_);
  auto& memory = buffer();
  warming_ = {};
  background_.post([&memory, need, stop = warming_.get_token()] {
    best_effort([&] {  // The save will try again, and report.
      memory.warm(need.bytes, stop);
      if (need.device) memory.pin(*need.device);
    });
  });
}

void Saver::end_overlap() {
  if (overlapping_) std::exchange(overlapping_, nullptr)->writer->pipeline().end_overlap();
}

void Saver::end_overlap_if_copied() {
  if (overlapping_ && overlapping_->writer->pipeline().has_copied()) end_overlap();
}

void Saver::spoil_overlap() {
  if (!overlapping_) return;
  overlapping_->writer->pipeline().abort(std::make_exception_ptr(
      Error(ErrorCode::invalid_use,
            cat("step ", overlapping_->step, " was not saved: mode=overlap needs ",
                "on_before_optimizer_step before every update, and the next one came without"))));
  end_overlap();
}

void Saver::wait() {
  warming_.request_stop();
  end_overlap();
  while (!background_.is_idle(Interrupt::interval)) interrupt_.check();
  background_.drain();
}

void Saver::follow(Lineage lineage) {
  wait();
  lineage_ = std::move(lineage);
  held_step_ = -1;
  to_beat_.reset();
}

void Saver::release() {
  warming_.request_stop();
  end_overlap();
  background_.drain();
  folder_.reset();
  buffer_.reset();
  owner_.reset();
}

void Saver::throw_unresolved() {
  if (!unresolved_) return;
  reporter_.take_failure();  // The caller would hear of it twice, or of an older one next.
  std::rethrow_exception(std::exchange(unresolved_, nullptr));
}

void Saver::stamp(Manifest& manifest) {
  const auto& run = *folder_;
  if (!lineage_ || lineage_->generation < run.generation()) lineage_ = newest_lineage(run);
  manifest.generation = lineage_->generation;
  if (settings_.on_existing == OnExisting::replace && goes_behind(run.history(), manifest)) {
    lineage_ = new_lineage(run);
  }
  manifest.id = names::random_id();
  manifest.run_id = lineage_->run_id;
  manifest.generation = lineage_->generation;
  manifest.created_at = timestamp_now();
  manifest.retention = rules_;
  manifest.pointer = settings_.pointer;
}

Path Saver::save(SaveJob job) {
  auto& run = folder();
  auto& manifest = job.manifest;
  stamp(manifest);
  const auto* holder = find_named(run.history(), manifest.folder);
  // A disk that fails a commit may also fail its undoing. The next try must not be refused for it.
  const auto landing = holder != nullptr && holder->manifest.id == uncommitted_id_
                           ? Landing::supersede
                           : decide_landing(run.history(), manifest, settings_.on_existing);
  if (holder != nullptr && landing == Landing::skip) return stand_in(*holder, job);

  const auto step = manifest.step;
  const auto destination = settings_.dir / manifest.folder;
  const bool complete = !manifest.partial;
  const auto began = environment_.now();
  reporter_.post({.kind = Event::Kind::started, .step = step, .path = destination});
  const auto flight = std::make_shared<Flight>(step, run.stage(manifest.folder, landing),
                                               destination, landing, job.prune, began);
  const Step held_before = held_step_;
  try {
    job.write_extra_files(flight->staged);
    flight->writer = std::make_unique<CheckpointWriter>(std::move(job.items), std::move(manifest),
                                                        settings_, buffer());
    if (complete) held_step_ = step;
    background_.post([this, flight, held_before] {
      if (!finish(*flight)) held_step_ = held_before;
    });
  } catch (...) {
    held_step_ = held_before;
    best_effort([&] { run.commit().abandon(flight->staged); });
    throw;
  }
  if (job.overlap) {
    flight->writer->pipeline().begin_overlap();
    overlapping_ = flight;
  } else {
    flight->writer->pipeline().snapshot();
  }
  if (settings_.mode == Mode::sync) wait();
  return destination;
}

/// A checkpoint stands in for a save only if it is whole and of the same run.
Path Saver::stand_in(const Entry& existing, const SaveJob& job) {
  CheckpointReader reader(environment_.disk, existing);
  require_contract(existing, {.pinned = job.manifest.contract}, settings_.accept_changes);
  reader.verify(thread_count(settings_.threads));
  if (existing.step() == job.manifest.step && !existing.manifest.partial)
    held_step_ = existing.step();
  reporter_.post({.kind = Event::Kind::skipped,
                  .step = job.manifest.step,
                  .path = existing.path,
                  .message = "it exists, and on_existing=skip"});
  return existing.path;
}

/// Runs part of a background job, and reports its failure.
template <class Work>
bool Saver::attempt(Step step, const Path& path, const Work& work) noexcept {
  try {
    work();
    return true;
  } catch (...) {
    reporter_.post_failed(step, path);
    reporter_.keep_failure();
    return false;
  }
}

bool Saver::finish(Flight& flight) noexcept {
  Event committed{.kind = Event::Kind::committed, .step = flight.step, .path = flight.destination};
  if (!attempt(flight.step, flight.destination, [&] { commit(flight, committed); })) return false;

  const auto name = flight.destination.filename().string();
  attempt(flight.step, settings_.dir, [&] { folder_->update_pointer(settings_.pointer); });
  committed.seconds = environment_.now() - flight.began;
  reporter_.post(std::move(committed));
  attempt(flight.step, settings_.dir, [&] {
    if (flight.landing == Landing::replace) folder_->drop_replaced(name);
    if (flight.prune) prune(name);
  });
  slowest_seconds_ = std::max<double>(slowest_seconds_, environment_.now() - flight.began);
  return true;
}

void Saver::commit(Flight& flight, Event& committed) try {
  auto entry = flight.writer->write(environment_.disk, flight.staged, flight.destination);
  committed.bytes = entry.manifest.bytes();
  const auto unhealthy = entry.manifest.unhealthy;
  if (flight.landing == Landing::replace) require_no_worse(folder_->history(), entry.manifest);
  uncommitted_id_ = entry.manifest.id;
  folder_->publish(flight.staged, std::move(entry), flight.landing);
  uncommitted_id_.reset();
  unresolved_ = nullptr;
  if (unhealthy.empty()) return;
  reporter_.post({.kind = Event::Kind::warning,
                  .step = flight.step,
                  .path = flight.destination,
                  .message = "marked unhealthy: there is " + unhealthy});
} catch (...) {
  unresolved_ = std::current_exception();
  best_effort([&] { folder_->commit().abandon(flight.staged); });
  best_effort([&] { folder_->refresh(); });
  throw;
}

void Saver::prune(const std::string& spared) {
  auto dropped = to_prune(folder_->history(), rules_);
  std::erase_if(dropped, [&](const Entry* entry) { return entry->name == spared; });
  folder_->prune(dropped);
  const std::scoped_lock guard(to_beat_mutex_);
  to_beat_ = value_to_beat(folder_->history(), rules_);
}

void Saver::add_metrics(Step step, Metrics metrics) {
  if (!owner_) folder();
  background_.post([this, step, metrics = std::move(metrics)] {
    attempt(step, settings_.dir, [&] {
      folder_->refresh();
      const auto run_id = lineage_ ? lineage_->run_id : newest_lineage(*folder_).run_id;
      if (folder_->add_metrics(run_id, step, metrics)) {
        if (rules_.keep_best && !unresolved_) prune("");
      } else if (earns_a_place(metrics, value_to_beat(folder_->history(), rules_), rules_)) {
        reporter_.post({.kind = Event::Kind::skipped,
                        .step = step,
                        .message = "its metric is among the best, but the step has no checkpoint "
                                   "and its state is gone or in mid-update"});
      }
    });
  });
}

bool Saver::would_rank(const Metrics& metrics) {
  {
    // Most metrics fail this test, and then training need not wait for a save in flight.
    const std::scoped_lock guard(to_beat_mutex_);
    if (!earns_a_place(metrics, to_beat_, rules_)) return false;
  }
  const auto& history = folder().history();
  const bool same_run =
      lineage_ && !history.empty() && history.back().manifest.run_id == lineage_->run_id;
  to_beat_ = same_run ? value_to_beat(history, rules_) : std::nullopt;
  return earns_a_place(metrics, to_beat_, rules_);
}

}  // namespace stepkeep
