#include "cli/rehearse/runner.hpp"

#include <cstdio>
#include <thread>

#include "cli/rehearse/child_process.hpp"
#include "cli/target.hpp"
#include "format/names.hpp"
#include "settings/validate.hpp"

namespace stepkeep::cli {
namespace {

/// Keeps the program away from its own storage. `Rehearsal::steer` does the rest.
constexpr std::string_view steering =
    "mirror=none;init_from=none;resume=auto;save_final=true;export=none;commit=auto";

/// What the program's processes have said. See run/rehearsal.hpp.
struct Notes {
  explicit Notes(const Path& folder) {
    for (const auto& name : Disk().list(folder)) {
      if (names::is_hidden(name)) continue;
      const auto note = parse_json(Disk().read_text(folder / name, limits::typed_bytes), name);
      take(JsonReader(note, name));
    }
  }

  void take(const JsonReader& note) {
    if (const auto made = note["made"]; !made.is_null())
      dirs[made["process"].count()].insert(made["dir"].string());
    if (const auto loaded = note["loaded_weights"]; !loaded.is_null())
      read_dirs.insert(loaded["dir"].string());
    if (note["began"].flag()) ++runs_begun;
    if (!note["restored"].is_null()) restored.insert(note["restored"].count());
    if (!note["epoch_ended"].is_null()) epoch_end = note["epoch_ended"].count();
    has_stopped |= !note["stopped"].is_null();
    if (note["untracked"].is_null()) return;
    for (const auto& each : note["untracked"].elements()) {
      untracked.insert({each["what"].string(), each["rank"].count(), each["start"].string()});
    }
  }

  /// Says so if there are several Checkpointers. More that read the same folder, or that load
  /// weights, do not count.
  [[nodiscard]] std::string several() const {
    for (const auto& [process, own] : dirs) {
      std::vector<std::string> others;
      std::ranges::set_difference(own, read_dirs, std::back_inserter(others));
      if (others.size() > 1) return cat("for ", join(others, " and "));
    }
    return runs_begun > 1 ? cat(runs_begun, " of which train") : "";
  }

  std::map<std::int64_t, std::set<std::string>> dirs;  ///< By process.
  std::set<std::string> read_dirs;
  int runs_begun = 0;
  std::set<Step> restored;
  std::optional<Step> epoch_end;
  bool has_stopped = false;
  std::set<Untracked> untracked;
};

Path make_root(const std::string& keep) {
  auto root = keep.empty() ? resolve(std::filesystem::temp_directory_path() /
                                     ("stepkeep-rehearsal-" + names::random_id()))
                           : resolve(keep);
  if (root.native().find_first_of(";\"") != std::string::npos) {
    fail(ErrorCode::invalid_use, "STEPKEEP_SET cannot name ", root,
         ", which holds a ';' or a '\"'. Give --keep another folder");
  }
  if (!Disk().list(root).empty())
    fail(ErrorCode::invalid_use, root, " is not empty; give --keep a new folder");
  keep.empty() ? Disk().ensure_private_folder(root) : Disk().ensure_folder(root);
  return root;
}

Path folder_of(const Trial& trial) { return trial.log.parent_path(); }

}  // namespace

Runner::Runner(std::vector<std::string> command, RehearsalPlan plan, const std::string& keep)
    : command_(std::move(command)),
      plan_(std::move(plan)),
      keeps_(!keep.empty()),
      root_(make_root(keep)),
      dir_(root_ / "run"),
      overrides_(cat(overrides_from_outside(), ';', steering, ";dir=\"", dir_, '"')) {}

Runner::~Runner() {
  if (keeps_) best_effort([&] { move_out_after(-1, unbroken_); });
  best_effort([&] { Disk().remove_tree(keeps_ ? dir_ : root_); });
}

void Runner::require_not_interrupted() const {
  if (signals_.received()) fail(ErrorCode::invalid_use, "the rehearsal was interrupted");
}

void Runner::print_tail(const Path& log) {
  constexpr std::uint64_t most_bytes = 4000;
  constexpr std::size_t most_lines = 30;
  const auto file = Disk().open(log);
  const auto bytes = std::min(file.size(), most_bytes);
  auto text = file.read_text(file.size() - bytes, bytes);
  std::ranges::replace(text, '\r', '\n');  // Progress bars.
  auto lines = split(text, '\n');
  std::erase(lines, "");
  Page page;
  page.line(lines.empty() ? "The program has printed nothing." : "The program's output ends with:");
  for (const auto line : std::span(lines).last(std::min(lines.size(), most_lines)))
    page.line("  ", line);
  std::fputs(page.text().c_str(), stderr);
}

std::string Runner::wait_for_program(const Path& notes, const Path& log) const {
  plan_.write_to(notes);
  ChildProcess program(
      command_,
      {{"STEPKEEP_SET", overrides_}, {rehearsal_variable, notes}, {"PYTHONUNBUFFERED", "1"}}, log);
  while (true) {
    require_not_interrupted();
    if (auto outcome = program.outcome()) return *outcome;
    if (const Notes heard(notes); heard.has_stopped || heard.runs_begun > 1) return "";
    std::this_thread::sleep_for(Interrupt::interval);
  }
}

Trial Runner::run(const std::string& name, std::optional<Step> from) {
  const auto folder = root_ / name;
  const auto label = from ? cat("the run that resumes from step ", *from) : "the program";
  Trial trial{.checkpoints = {}, .untracked = {}, .log = folder / "output.log"};
  Disk().ensure_folder(folder / ".notes");
  const auto failure = wait_for_program(folder / ".notes", trial.log);
  const Notes notes(folder / ".notes");
  if (const auto several = notes.several(); !several.empty()) {
    refuse(trial, label, " makes several Checkpointers, ", several,
           ", and a rehearsal can follow only one");
  }
  if (!failure.empty()) refuse(trial, label, " has failed, with ", failure);
  if (notes.dirs.empty()) refuse(trial, label, " has ended, and never made a Checkpointer");
  if (notes.runs_begun == 0 && !from)
    refuse(trial, label, " has made a Checkpointer, but neither trained nor saved with it");
  if (from && !notes.restored.contains(*from)) refuse(trial, label, " has not restored that step");

  trial.untracked = notes.untracked;
  trial.epoch_end = notes.epoch_end;
  for (const auto& entry : read_catalog(Disk(), dir_).history) {
    if (!entry.problem && !entry.manifest.partial && entry.step() > from.value_or(0)) {
      trial.checkpoints.emplace(entry.step(), entry);
    }
  }
  return trial;
}

void Runner::move_out_after(Step step, Trial& trial) const {
  for (const auto& entry : read_catalog(Disk(), dir_).history) {
    if (entry.step() <= step || trial.log.empty()) continue;
    const auto place = folder_of(trial) / entry.name;
    Disk().rename(entry.path, place);
    const auto kept = trial.checkpoints.find(entry.step());
    if (kept != trial.checkpoints.end() && kept->second.path == entry.path)
      kept->second.path = place;
  }
}

const Trial& Runner::run_unbroken() {
  unbroken_ = run("unbroken", {});
  const auto search_limit = std::exchange(plan_.epoch_end_by, 0);
  auto& saved = unbroken_.checkpoints;
  const auto planned_end = saved.lower_bound(std::ranges::max(plan_.saves));
  if (const auto end = unbroken_.epoch_end; end && end < search_limit) {
    plan_.saves.push_back(*end + 1);
    plan_.saves.push_back(std::min(plan_.furthest, *end + RehearsalPlan::steps_after_a_resume));
  } else if (planned_end != saved.end()) {
    saved.erase(std::next(planned_end), saved.end());  // The search was in vain.
  }
  return unbroken_;
}

Trial Runner::resume_from(Step step, const std::string& name) {
  move_out_after(step, unbroken_);
  Trial trial{.checkpoints = {}, .untracked = {}, .log = root_ / name / "output.log"};
  {
    // Also after a failure, so that none is taken for the unbroken run's.
    const OnExit move_out([&] { move_out_after(step, trial); });
    trial = run(name, step);
  }
  return trial;
}

void Runner::discard(const Trial& trial) const {
  if (!keeps_) Disk().remove_tree(folder_of(trial));
}

}  // namespace stepkeep::cli
