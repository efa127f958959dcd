#include "reliability/scenarios.hpp"

namespace stepkeep::test {
namespace {

/// Begins, does `work`, and ends.
std::function<void(Process&)> in_training(void (*work)(Process&)) {
  return [work](Process& process) {
    process.begin();
    work(process);
    process.end();
  };
}

std::vector<Scenario> all_scenarios() {
  // The pointer's syncs would hide the lack of others, so most scenarios go without it.
  return {
      {.name = "FirstSave", .settings = {.pointer = ""}},
      {.name = "TrackedFiles", .settings = {.pointer = ""}, .tracks_files = true},
      {.name = "LaterSaveAndPointer", .earlier_steps = 1},
      {.name = "Prune", .settings = {.keep_last = 1, .pointer = ""}, .earlier_steps = 1},
      {.name = "Replace",
       .settings = {.on_existing = OnExisting::replace, .pointer = ""},
       .earlier_steps = 1,
       .act = in_training([](Process& process) { process.save_again(); })},
      {.name = "SetAsideDamagedTensors",
       .settings = {.pointer = ""},
       .tracks_files = true,
       .earlier_steps = 2,
       .damaged_file = "model.safetensors",
       .act = in_training([](Process&) {})},
      {.name = "SetAsideDamagedManifest",
       .settings = {.pointer = ""},
       .earlier_steps = 2,
       .damaged_file = "manifest.json",
       .act = in_training([](Process&) {})},
      {.name = "Rollback", .earlier_steps = 3, .act = in_training([](Process& process) {
                                                 process.roll_back_to(1);
                                               })},
      {.name = "UndoRollback",
       .settings = {.pointer = ""},
       .earlier_steps = 3,
       .before = in_training([](Process& process) {
         process.roll_back_to(1);
         process.step();  // It takes a name that the undo needs.
       }),
       .act = [](Process& process) { process.undo_rollback(); }},
      {.name = "LateMetric",
       .settings = {.keep_last = 1, .keep_best = 1, .best_metric = "loss", .pointer = ""},
       .earlier_steps = 1,
       .act = in_training([](Process& process) { process.report_best_metric(); })},
      {.name = "SharedFile",
       .settings = {.keep_last = 2, .pointer = ""},
       .has_base = true,
       .earlier_steps = 2},
      {.name = "PartingOfASharedFile",
       .settings = {.keep_last = 2, .keep_every_steps = 2, .pointer = ""},
       .has_base = true,
       .earlier_steps = 6,
       .act = in_training([](Process& process) { process.roll_back_to(4); })},
      {.name = "Shedding",
       .settings = {.pointer = "", .verify = Verify::sha256, .keep_full_last = 2},
       .earlier_steps = 2},
      {.name = "Export",
       .settings = {.pointer = ""},
       .earlier_steps = 1,
       .act = in_training([](Process& process) { process.job.checkpoints.export_weights(); })},
  };
}

}  // namespace

World Scenario::prepare() const {
  SimulatedDisk empty;
  if (tracks_files) {
    const Disk disk(empty);
    disk.ensure_folder(tracked_folder);
    disk.replace_file(tracked_folder / "words.txt", "one two three");
  }
  Process earlier({mount, settings, tracks_files, has_base, empty.state()});
  if (earlier_steps > 0) {
    earlier.begin();
    while (earlier.job.step < earlier_steps) earlier.step();
    earlier.end();
  }
  if (!damaged_file.empty()) earlier.damage(damaged_file);
  auto world = earlier.world();
  if (before) {
    Process second(world);
    before(second);
    world = second.world();
  }
  world.disk = world.disk.only_synced();
  return world;
}

std::vector<Scenario> scenarios_on(std::initializer_list<Mount> mounts) {
  std::vector<Scenario> chosen;
  for (const auto mount : mounts) {
    for (auto& scenario : all_scenarios()) {
      if (mount == Mount::bucket && scenario.settings.on_existing == OnExisting::replace) continue;
      if (mount != Mount::local && mount != Mount::nfs && scenario.has_base) continue;
      // Without renames, each checkpoint that an undo moves adds some forty crash points.
      if (mount != Mount::local && scenario.before) scenario.earlier_steps = 2;
      scenario.mount = mount;
      chosen.push_back(std::move(scenario));
    }
  }
  return chosen;
}

std::ostream& operator<<(std::ostream& out, const Scenario& scenario) {
  return out << scenario.name << "On" << name_of(scenario.mount);
}

}  // namespace stepkeep::test
