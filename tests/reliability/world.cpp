#include "reliability/world.hpp"

#include "store/undo_rollback.hpp"

namespace stepkeep::test {
namespace {

Settings completed(Settings settings) {
  settings.dir = run_folder;
  settings.every_steps = 1;
  settings.mode = Mode::sync;  // So that the ledger changes only while the disk is at rest.
  settings.threads = 1;
  return settings;
}

void settle_undo(Ledger& ledger, bool is_done) {
  (is_done ? ledger.live : ledger.set_aside).merge(std::exchange(ledger.returning, {}));
  (is_done ? ledger.set_aside : ledger.live).merge(std::exchange(ledger.leaving, {}));
}

}  // namespace

Stamp stamp_from(const Json& value) {
  return {.step = value.at(0).as_int64(), .process = value.at(1).to_number<int>()};
}

Process::Process(World world)
    : disk(std::move(world.disk)),
      files(world.mount, disk),
      job(completed(world.settings), sharing_any_size(files.environment())),
      world_{world.mount, world.settings, world.tracks_files, world.has_base, {}, world.ledger} {
  ++world_.ledger.processes;
  base.add("weight", {2}, Role::frozen_parameter);
  if (world_.has_base) job.checkpoints.track("base", base);
  if (world_.tracks_files) job.checkpoints.track_files("data", tracked_folder);
  job.checkpoints.add_listener([this](const Event& event) { record(event); });
}

void Process::record(const Event& event) {
  auto& ledger = world_.ledger;
  if (event.kind == Event::Kind::exported) ledger.exports.insert(event.path);
  if (event.kind == Event::Kind::committed) {
    ledger.live.insert({event.step, ledger.processes});
    last_saved_ = event.path;
  }
  if (event.kind == Event::Kind::restored) {
    const auto resumed = stamp_from(job.model.value);
    if (!ledger.returning.empty()) settle_undo(ledger, ledger.returning.contains(resumed));
    ledger.live.insert(resumed);
    if (ledger.leaving.contains(resumed)) ledger.live.merge(std::exchange(ledger.leaving, {}));
    if (!ledger.leaving.empty() && resumed.step < ledger.leaving.begin()->step) {
      ledger.set_aside.merge(ledger.leaving);
    }
  }
}

void Process::stamp(Step step) { job.model.value = {step, world_.ledger.processes}; }

void Process::begin() {
  job.begin();
  is_training_ = true;
}

void Process::step() {
  stamp(job.step + 1);
  job.update();
}

void Process::save_again() {
  stamp(job.step);
  job.checkpoints.save(job.step);
}

void Process::report_best_metric() {
  job.checkpoints.on_evaluation(job.step, {{"loss", -1}});
  job.checkpoints.wait();
  world_.ledger.best = job.step;
}

void Process::roll_back_to(Step target) {
  auto& ledger = world_.ledger;
  while (ledger.live.rbegin()->step > target) {
    ledger.leaving.insert(ledger.live.extract(*ledger.live.rbegin()));
  }
  job.step = job.checkpoints.rollback(target).step;
}

void Process::undo_rollback() {
  auto& ledger = world_.ledger;
  ledger.returning = std::exchange(ledger.set_aside, {});
  while (ledger.live.rbegin()->step >= ledger.returning.begin()->step) {
    ledger.leaving.insert(ledger.live.extract(*ledger.live.rbegin()));
  }
  test::undo_rollback(run_folder, files.environment());
  settle_undo(ledger, true);
}

void Process::end() {
  is_training_ = false;
  job.checkpoints.on_train_end();
}

void Process::damage(const std::string& file) {
  const Disk direct(disk);
  auto text = direct.read_text(last_saved_ / file, 10'000);
  text.back() = static_cast<char>(text.back() ^ 1);
  direct.remove(last_saved_ / file);
  direct.write_file(last_saved_ / file, text);
  direct.sync_folder(last_saved_);
  auto& ledger = world_.ledger;
  ledger.damaged = *ledger.live.rbegin();
  ledger.leaving.insert(ledger.live.extract(*ledger.damaged));
}

World Process::world() const {
  auto world = world_;
  world.disk = disk.state();
  return world;
}

void carry_on(Process& process) {
  process.begin();
  process.step();
  process.end();
}

}  // namespace stepkeep::test
