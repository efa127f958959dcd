#include "run/lineage.hpp"

#include <algorithm>
#include <ranges>

#include "fail.hpp"
#include "format/names.hpp"
#include "transfer/checkpoint_reader.hpp"

namespace stepkeep {
namespace {

bool is_in(const History& history, const Entry& entry) {
  return std::ranges::any_of(
      history, [&](const Entry& each) { return each.manifest.id == entry.manifest.id; });
}

void set_aside_unreadable(RunWriter& run) {
  while (!run.history().empty() && run.history().front().problem) {
    const auto entry = run.history().front();
    run.set_aside(entry.name, why_unfit(entry, {}));
  }
}

Lineage make_newest(RunWriter& run, const Entry& target, const Reasons& reasons) {
  // What cannot be read may be ahead. In the mirror it stays for good, and would fork at every
  // start.
  const bool forks = std::ranges::any_of(run.overall().history, [&](const Entry& entry) {
    return entry.problem ? !is_remote(entry) : is_ahead(entry, target);
  });
  if (forks) run.fork_at(target, reasons);
  set_aside_unreadable(run);
  // What was passed over and is still there shares the target's step.
  for (const auto& [name, reason] : reasons) {
    const auto* entry = find_named(run.history(), name);
    if (entry != nullptr && !entry->manifest.partial) run.set_aside(name, reason);
  }
  return {.run_id = target.manifest.run_id, .generation = run.generation()};
}

Lineage continue_from_elsewhere(RunWriter& run, const Entry& origin) {
  const auto history = run.overall().history;
  const auto* last = newest(history);
  if (last != nullptr && last->step() >= origin.step()) {
    fail(ErrorCode::behind, "cannot go on from ", origin.path, " at step ", origin.step(), ", as ",
         last->path, " is not behind it. Use resume=auto with init_from, `stepkeep rollback`, ",
         "or another dir");
  }
  set_aside_unreadable(run);
  const auto lineage = newest_lineage(run);
  return lineage.run_id == origin.manifest.run_id ? lineage : new_lineage(run);
}

}  // namespace

std::string why_unusable(Disk disk, const Entry& entry, const Needs& needs, std::size_t threads) {
  if (auto reason = why_unfit(entry, needs); !reason.empty() || is_remote(entry)) return reason;
  try {
    CheckpointReader(disk, entry).verify(threads);
    return "";
  } catch (const Error& error) {
    if (!is_damage(error.code())) throw;
    return error.what();
  }
}

Lineage newest_lineage(const RunWriter& run) {
  const auto history = run.overall().history;
  const auto* last = newest(history);
  return {.run_id = last != nullptr ? last->manifest.run_id : names::random_id(),
          .generation = run.generation()};
}

Lineage new_lineage(const RunWriter& run) {
  return {.run_id = names::random_id(),
          .generation = run.generation() + (run.overall().history.empty() ? 0 : 1)};
}

Lineage continue_from(RunWriter& run, Disk disk, Origin origin, std::size_t threads) {
  if (!is_in(run.history(), origin.entry)) return continue_from_elsewhere(run, origin.entry);
  const auto history = run.overall().history;
  for (const auto& entry : std::views::reverse(history)) {
    if (!is_ahead(entry, origin.entry)) break;
    auto& reason = origin.passed_over[reason_key(entry)];
    if (reason.empty()) reason = why_unusable(disk, entry, origin.needs, threads);
    if (reason.empty()) {
      fail(ErrorCode::behind, "going on from step ", origin.entry.step(), " would abandon ",
           entry.path, ", which is newer and good. To do that, call rollback once",
           is_remote(entry) ? ""
                            : cat(" or run `stepkeep rollback ", entry.path.parent_path(), " --to ",
                                  origin.entry.name, '`'),
           ", and then use resume=auto");
    }
  }
  return make_newest(run, origin.entry, origin.passed_over);
}

Lineage roll_back(RunWriter& run, const Entry& target, const Reasons& reasons) {
  if (!is_in(run.history(), target)) {
    fail(ErrorCode::invalid_use, "cannot roll back to ", target.path,
         ": it is not one of this run's live checkpoints");
  }
  if (!target.is_healthy()) {
    fail(ErrorCode::unhealthy, "cannot roll back to ", target.path, ": there is ",
         target.manifest.unhealthy);
  }
  return make_newest(run, target, reasons);
}

void require_free_names(const RunWriter& run, const Path& dir, const std::string& pattern) {
  const names::Pattern folders(pattern);
  for (const auto& name : run.catalog().others) {
    if (!folders.matches(name) || !run.is_foreign(name)) continue;
    fail(ErrorCode::already_exists, dir / name, " has a checkpoint's name, but is no stepkeep ",
         "checkpoint. Move it away, or change the setting dir or name");
  }
}

}  // namespace stepkeep
