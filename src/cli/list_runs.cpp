#include "cli/list_runs.hpp"

#include "format/names.hpp"
#include "store/folder/writer_lock.hpp"

namespace stepkeep::cli {
namespace {

struct RunSummary {
  std::optional<Entry> latest{};
  std::optional<Entry> best{};
  std::string best_metric{};
  std::size_t checkpoints = 0;  ///< The live ones.
  std::uint64_t bytes = 0;      ///< Also of those set aside, and of the exports.
  SavingCost cost{};
  std::optional<bool> has_writer{};
  bool has_finished = false;
  std::string unhealthy{};  ///< What is wrong with the newest checkpoint's values.
  std::string damage{};
};

/// Empty if `dir` is no run. One that a job has only just begun counts.
std::optional<RunSummary> summarize(const Path& dir) try {
  RunReader reader(dir);
  auto& tier = reader.tier();
  tier.refresh();
  const auto disk = reader.disk();
  const auto catalog = tier.catalog();
  if (catalog.is_empty() && !disk.exists(dir / names::lock) && !disk.exists(dir / names::owner))
    return std::nullopt;

  RunSummary summary{.checkpoints = catalog.history.size(),
                     .has_writer = has_live_writer(disk, dir)};
  const auto exports = read_exports(disk, dir, catalog);
  for (const auto* group : {&catalog.history, &catalog.abandoned, &catalog.set_aside, &exports}) {
    for (const auto& entry : *group) summary.bytes += entry.manifest.bytes();
  }
  if (catalog.history.empty()) return summary;
  if (const auto& problem = catalog.history.front().problem) summary.damage = problem->what();
  if (const auto* latest = newest_healthy(catalog.history)) summary.latest = *latest;
  const RunView run({.disk = disk}, dir, catalog);
  if (const auto* best = run.best()) summary.best = *best;
  summary.best_metric = run.rules().best_metric;
  summary.cost = cost_of(catalog, catalog.history.back().manifest.run_id);
  if (const auto* last = newest(catalog.history); last != nullptr && !last->is_healthy())
    summary.unhealthy = cat(last->manifest.unhealthy, ", at step ", last->step());
  summary.has_finished = summary.unhealthy.empty() && tier.final_id() == last_id(catalog.history);
  return summary;
} catch (const Error& error) {
  return RunSummary{.damage = error.what()};  // The other runs are still listed.
}

Json json_of(const Path& dir, const RunSummary& run) {
  const auto text = [](const Path& path) {
    return is_utf8(path.native()) ? path.native() : printable(path.native());
  };
  Json best;
  if (run.best) {
    best = {{"step", run.best->step()},
            {"metric", run.best_metric},
            {"value", run.best->manifest.metrics.at(run.best_metric)}};
  }
  return {{"run", text(dir.filename())},
          {"path", text(dir)},
          {"step", run.latest ? Json(run.latest->step()) : Json()},
          {"created_at", run.latest ? Json(run.latest->manifest.created_at) : Json()},
          {"checkpoints", run.checkpoints},
          {"bytes", run.bytes},
          {"best", best},
          {"writing", or_null(run.has_writer)},
          {"finished", run.has_finished},
          {"unhealthy", or_null(run.unhealthy)},
          {"cost", encode_cost(run.cost)},
          {"damage", or_null(run.damage)}};
}

std::string notes_on(const RunSummary& run) {
  if (!run.damage.empty()) return cat("unreadable: ", run.damage);
  if (!run.unhealthy.empty())
    return cat(run.latest ? "" : "no healthy checkpoint; ", "unhealthy: ", run.unhealthy);
  if (!run.latest) return "no checkpoint";
  return run.has_finished ? "finished" : "";
}

Row row_of(const std::string& name, const RunSummary& run) {
  std::string best;
  if (run.best) {
    best = cat(format_metrics({{run.best_metric, run.best->manifest.metrics.at(run.best_metric)}}),
               " at ", run.best->step());
  }
  std::string writing = "unknown";
  if (run.has_writer) writing = *run.has_writer ? "yes" : "no";
  return {name,
          run.latest ? cat(run.latest->step()) : "",
          run.latest ? format_age(run.latest->manifest.created_at) : "",
          run.bytes > 0 ? format_bytes(run.bytes) : "",
          best,
          writing,
          notes_on(run)};
}

}  // namespace

std::optional<Report> list_runs(RunReader& reader, const std::vector<std::string>& names) {
  Report report{.json = boost::json::array()};
  std::vector<Row> rows{{"RUN", "STEP", "AGE", "SIZE", "BEST", "WRITING", "NOTES"}};
  for (const auto& name : names) {
    const auto dir = reader.path() / name;
    if (name == names::set_aside || reader.disk().kind(dir, Links::follow) != FileKind::folder)
      continue;
    const auto run = summarize(dir);
    if (!run) continue;
    report.fine &= run->damage.empty();
    report.json.get_array().push_back(json_of(dir, *run));
    rows.push_back(row_of(name, *run));
  }
  if (report.json.get_array().empty()) return std::nullopt;
  report.page.table("<>>><<<", std::move(rows));
  return report;
}

}  // namespace stepkeep::cli
