#include "cli/progress_bar.hpp"
#include "cli/target.hpp"
#include "fail.hpp"
#include "policy/retention.hpp"
#include "run/reporter.hpp"
#include "settings/validate.hpp"
#include "store/run_writer.hpp"

namespace stepkeep::cli {
namespace {

/// The recorded rules, each overridden by its flag. None for `--set-aside` alone.
Retention rules_for(const Path& dir, const Catalog& catalog, const Arguments& arguments) {
  if (arguments.set_aside && arguments.settings.empty()) return {};
  const auto recorded = recorded_retention(catalog.history);
  auto rules = retention_of(with_flags({.dir = dir,
                                        .keep_last = recorded.keep_last,
                                        .keep_best = recorded.keep_best,
                                        .keep_every_steps = recorded.keep_every_steps,
                                        .best_metric = recorded.best_metric,
                                        .best_mode = recorded.best_mode},
                                       arguments));
  if (!prunes(rules) && !arguments.set_aside) {
    fail(ErrorCode::invalid_use, "there is no rule to prune ", dir, " by; give --keep-last, ",
         "--keep-best, --keep-every-steps or --set-aside");
  }
  // This throws for a mistyped metric, which would rank nothing and so delete the best.
  if (rules.keep_best && rules.best_metric != recorded.best_metric) {
    look_up(Disk(), dir, catalog, "best", rules);
  }
  return rules;
}

/// The older checkpoints are what a resume falls back on, so they stay while its own is damaged.
void require_resumable(const Path& dir, const History& history) {
  if (history.empty()) return;
  auto complete = history;
  std::erase_if(complete, [](const Entry& entry) { return entry.manifest.partial; });
  try {
    open_verified(without_fallback({.candidates = complete.empty() ? history : complete}));
  } catch (const Error& error) {
    if (!is_damage(error.code())) throw;
    fail(error.code(), "nothing was pruned, as a resume would meet damage: ", error.what(),
         ". Resume the run, or use `stepkeep rollback ", dir, " --to STEP`, to set it aside");
  }
}

struct Plan {
  std::vector<const Entry*> live;
  std::vector<const Entry*> set_aside{};
};

Plan make_plan(const Path& dir, const Catalog& catalog, const Arguments& arguments) {
  Plan plan{.live = to_prune(catalog.history, rules_for(dir, catalog, arguments))};
  if (arguments.set_aside) {
    for (const auto& entry : catalog.abandoned) plan.set_aside.push_back(&entry);
    for (const auto& entry : catalog.set_aside) plan.set_aside.push_back(&entry);
  }
  if (!plan.live.empty() || !plan.set_aside.empty()) require_resumable(dir, catalog.history);
  return plan;
}

Report report_on(const Plan& plan, const Path& dir, const Catalog& catalog, bool dry_run) {
  boost::json::array pruned;
  std::vector<Row> rows{{"NAME", "STEP", "SIZE"}};
  std::uint64_t bytes = 0;
  for (const auto* group : {&plan.live, &plan.set_aside}) {
    for (const auto* entry : *group) {
      auto info = describe(*entry);
      info.set_aside = group == &plan.set_aside;
      pruned.push_back(to_json(info));
      rows.push_back({info.path.lexically_relative(dir), format_step(info.step),
                      entry->problem ? "" : format_bytes(info.bytes)});
      bytes += info.bytes;
    }
  }
  const auto kept = catalog.history.size() - plan.live.size();
  Report report{
      .json = {{"dry_run", dry_run}, {"pruned", pruned}, {"bytes", bytes}, {"kept", kept}}};
  report.page.table("<>>", std::move(rows));
  report.page.paragraph();
  report.page.line(dry_run ? "would prune " : "pruned ", count_of(pruned.size(), "checkpoint"),
                   " (", format_bytes(bytes), ") and ", dry_run ? "keep " : "kept ", kept);
  return report;
}

}  // namespace

Report prune(const Arguments& arguments) {
  const auto dir = resolve(arguments.path);
  const auto catalog = read_used_run(dir);
  if (arguments.dry_run) return report_on(make_plan(dir, catalog, arguments), dir, catalog, true);

  rules_for(dir, catalog, arguments);  // Wrong use is refused before anything changes.
  RunWriter run(Disk(), dir, CommitMode::automatic, RunWriter::Purpose::tidy,
                [](const Event& event) {
                  if (event.kind != Event::Kind::pruned) print_event(event);
                });
  const auto locked = run.catalog();  // A copy, as pruning changes the writer's.
  const auto plan = make_plan(dir, locked, arguments);
  run.prune(plan.live);
  run.prune(plan.set_aside);
  return report_on(plan, dir, locked, false);
}

}  // namespace stepkeep::cli
