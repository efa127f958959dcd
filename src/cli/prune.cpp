#include "base/fail.hpp"
#include "cli/progress_bar.hpp"
#include "cli/target.hpp"
#include "format/names.hpp"
#include "policy/sharing.hpp"
#include "settings/validate.hpp"
#include "store/merge.hpp"

namespace stepkeep::cli {
namespace {

/// The recorded rules, each overridden by its flag. None for `--set-aside` alone.
Settings settings_for(const Path& dir, const RunView& run, const Arguments& arguments) {
  if (arguments.set_aside && arguments.settings.empty()) return {.dir = dir};
  const auto& recorded = run.rules();
  const auto mode = recorded.best_metric.empty() ? std::nullopt : std::optional(recorded.best_mode);
  auto settings = with_flags({.dir = dir,
                              .keep_last = recorded.keep_last,
                              .keep_best = recorded.keep_best,
                              .keep_every_steps = recorded.keep_every_steps,
                              .best_metric = recorded.best_metric,
                              .best_mode = mode,
                              .keep_every_seconds = recorded.keep_every_seconds,
                              .keep_full_last = recorded.keep_full_last},
                             arguments);
  const auto rules = retention_of(settings);
  if (!rules.prunes() && !rules.keep_full_last && !arguments.set_aside) {
    fail(ErrorCode::invalid_use, "there is no rule to prune ", dir, " by; give --keep-last, ",
         "--keep-best, --keep-every-steps, --keep-every-seconds, --keep-full-last or --set-aside");
  }
  // This throws for a mistyped metric, which would rank nothing and so delete the best.
  if (rules.keep_best && rules.best_metric != recorded.best_metric) {
    std::ignore = RunView({}, dir, run.catalog(), rules).find("best");
  }
  return settings;
}

/// The older checkpoints are what a resume falls back on, so they stay while its own is damaged.
void require_resumable(const Path& dir, const History& history) {
  if (history.empty()) return;
  auto complete = history;
  std::erase_if(complete,
                [](const Entry& entry) { return entry.manifest.partial || entry.is_shed(); });
  try {
    open_verified(Lookup{.candidates = complete.empty() ? history : complete}.entry());
  } catch (const Error& error) {
    if (!is_damage(error.code())) throw;
    fail(error.code(), "nothing was pruned, as a resume would meet damage: ", error.what(),
         ". Resume the run, or use `stepkeep rollback ", dir, " --to STEP`, to set it aside");
  }
}

/// After shedding, a resume may have no other checkpoint to fall back on.
void require_fallback(const History& history) {
  const auto newest = two_newest_whole(history, {});
  if (newest.size() < 2) return;
  const auto& fallback = *newest[1];
  try {
    open_verified(fallback);
  } catch (const Error& error) {
    if (!is_damage(error.code())) throw;
    fail(error.code(),
         "nothing was pruned, as a checkpoint that would stay whole is damaged: ", error.what(),
         ". Delete ", fallback.path, ", and prune again");
  }
}

/// What goes.
struct Plan {
  History live;
  History set_aside{};
  std::vector<Shedding> shed{};
  std::size_t kept = 0;

  [[nodiscard]] bool is_empty() const { return live.empty() && set_aside.empty() && shed.empty(); }
};

void verify_what_stays(const Path& dir, const History& history, const Plan& plan) {
  require_resumable(dir, history);
  if (!plan.shed.empty()) require_fallback(history);
}

/// Only the mirror itself can tell whether it holds a checkpoint's successor.
std::vector<Shedding> plan_shedding(RunToChange& target, const Catalog& run,
                                    const std::string& mirror_address) {
  auto& repository = target.repository;
  const auto& dir = target.settings.dir;
  if (!target.settings.keep_full_last) return {};
  if (!mirror_address.empty()) {
    const auto mirror = open_tier(mirror_address);
    mirror->refresh();
    const auto there = mirror->catalog();
    if (there.is_empty() || !are_related(run, there))
      fail(ErrorCode::invalid_use, mirror_address, " is no mirror of ", dir);
    return repository.plan_shedding(run, repository.disk(), &there);
  }
  auto plans = repository.plan_shedding(run, repository.disk(), nullptr);
  if (plans.empty() || names::is_address(dir) || run.history.back().manifest.mirror.empty())
    return plans;
  fail(ErrorCode::invalid_use, "the run in ", dir, " has a mirror, and a checkpoint sheds only ",
       "once that holds a later one. Give its address with --mirror, or --keep-full-last none");
}

/// Also gives the target the rules to prune by.
Plan plan_for(RunToChange& target, const RunView& run, const Arguments& arguments) {
  target.settings = settings_for(target.settings.dir, run, arguments);
  const auto& catalog = run.catalog();
  Plan plan{.live = target.repository.expendable(catalog.history)};
  plan.kept = catalog.history.size() - plan.live.size();
  plan.shed = plan_shedding(target, catalog, arguments.destination);
  if (arguments.set_aside) {
    plan.set_aside = catalog.abandoned;
    std::ranges::copy(catalog.set_aside, std::back_inserter(plan.set_aside));
  }
  return plan;
}

Report report_on(const Plan& plan, const Path& dir, bool dry_run) {
  const auto& [live, set_aside, shed, kept] = plan;
  boost::json::array pruned;
  std::vector<Row> rows{{"NAME", "STEP", "SIZE"}};
  std::uint64_t bytes = 0;
  for (const auto* group : {&live, &set_aside}) {
    for (const auto& entry : *group) {
      auto info = describe(entry);
      info.set_aside = group == &set_aside;
      pruned.push_back(to_json(info));
      rows.push_back({info.path.lexically_relative(dir), format_step(info.step),
                      entry.problem ? "" : format_bytes(info.bytes)});
      bytes += info.bytes;
    }
  }
  boost::json::array shed_infos;
  std::uint64_t shed_bytes = 0;
  for (const auto& each : shed) {
    shed_infos.push_back(to_json(describe(each.entry)));
    rows.push_back({each.entry.path.lexically_relative(dir), format_step(each.entry.step()),
                    format_bytes(each.bytes), join(each.items)});
    shed_bytes += each.bytes;
  }
  if (!shed.empty()) rows[0].emplace_back("SHEDS");
  for (auto& row : rows) row.resize(rows[0].size());
  Report report{.json = {{"dry_run", dry_run},
                         {"pruned", pruned},
                         {"shed", shed_infos},
                         {"bytes", bytes + shed_bytes},
                         {"kept", kept}}};
  report.page.table(shed.empty() ? "<>>" : "<>><", std::move(rows));
  report.page.paragraph();
  report.page.line(dry_run ? "would prune " : "pruned ", count_of(pruned.size(), "checkpoint"),
                   " (", format_bytes(bytes), ") and ", dry_run ? "keep " : "kept ", kept);
  if (!shed.empty()) {
    report.page.line(dry_run ? "would shed " : "shed ", "the training state of ", shed.size(), " (",
                     format_bytes(shed_bytes), ")");
  }
  return report;
}

}  // namespace

Report prune(const Arguments& arguments) {
  RunToChange target(arguments.path, Event::Kind::pruned);
  auto& repository = target.repository;
  const auto& dir = target.settings.dir;
  std::ignore = settings_for(dir, repository.view_home(), arguments);  // Wrong use changes nothing.
  const auto before = arguments.dry_run ? repository.view_home() : target.lock();
  auto plan = plan_for(target, before, arguments);
  if (!plan.is_empty()) verify_what_stays(dir, before.catalog().history, plan);
  if (!arguments.dry_run && !plan.is_empty()) {
    repository.take_run(HomeTier::Purpose::tidy);
    // A live job may have saved until now, and an evaluator may have scored.
    const auto now = repository.view();
    plan = plan_for(target, now, arguments);
    if (last_id(now.catalog().history) != last_id(before.catalog().history))
      verify_what_stays(dir, now.catalog().history, plan);
    repository.home().remove(plan.live);
    repository.home().remove(plan.set_aside);
    repository.shed_in_home(plan.shed);
    repository.separate_newest();
  }
  return report_on(plan, dir, arguments.dry_run);
}

}  // namespace stepkeep::cli
