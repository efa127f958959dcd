#include "cli/list_runs.hpp"
#include "cli/target.hpp"

namespace stepkeep::cli {
namespace {

std::string notes_on(const CheckpointInfo& info, bool is_export) {
  std::vector<std::string> notes;
  if (info.latest) notes.emplace_back("latest");
  if (info.best) notes.emplace_back("best");
  if (is_export) notes.emplace_back("export");
  if (!is_export && !info.tag.empty()) notes.push_back(cat("tag ", info.tag));
  if (info.shed) notes.emplace_back("shed");
  if (info.set_aside) notes.emplace_back("set aside");
  if (!info.unhealthy.empty()) notes.push_back(cat("unhealthy: ", info.unhealthy));
  if (!info.damage.empty()) notes.push_back(cat("unreadable: ", info.damage));
  return join(notes);
}

std::string format_seconds(double seconds) {
  return cat(format_number(seconds, seconds < 999 ? 3 : 6), " s");
}

void add_cost(const Catalog& catalog, Page& page) {
  const auto* last = newest(catalog.history);
  const auto cost = last != nullptr ? cost_of(catalog, last->manifest.run_id) : SavingCost();
  if (cost.saves == 0) return;
  const auto in_all_and_each = [&](double seconds) {
    return cat(format_seconds(seconds), " (",
               format_seconds(seconds / static_cast<double>(cost.saves)), " a save)");
  };
  page.facts(
      {{"saved so far", cat(count_of(cost.saves, "checkpoint"), ", ", format_bytes(cost.bytes))},
       {"training waited", in_all_and_each(cost.waited_seconds)},
       {"until durable", in_all_and_each(cost.durable_seconds)}});
}

}  // namespace

Report ls(const Arguments& arguments) {
  RunReader reader(arguments.path);
  const auto& dir = reader.path();
  const auto run = view_run(reader);
  const auto& catalog = run.catalog();
  if (catalog.is_empty()) {
    if (auto runs = list_runs(reader, catalog.others)) return std::move(*runs);
  }
  std::map<Path, SavingCost> costs;
  for (const auto* group : {&catalog.history, &catalog.abandoned, &catalog.set_aside}) {
    for (const auto& entry : *group) costs[entry.path] = entry.manifest.cost;
  }
  Report report{.json = boost::json::array()};
  std::vector<Row> rows{{"NAME", "STEP", "AGE", "SIZE", "METRICS", "NOTES"}};
  const auto add_row = [&](const CheckpointInfo& info, bool is_export) {
    report.fine &= info.damage.empty() || info.set_aside;
    rows.push_back({info.path.lexically_relative(dir), format_step(info.step),
                    format_age(info.created_at),
                    info.damage.empty() ? format_bytes(info.bytes) : "",
                    format_metrics(info.metrics), notes_on(info, is_export)});
  };
  for (const auto& info : run.describe()) {
    auto& json = report.json.get_array().emplace_back(to_json(info));
    json.get_object()["cost"] = encode_cost(costs.at(info.path));
    add_row(info, false);
  }
  // Scripts take each element of the JSON array for a checkpoint.
  if (!arguments.json) {
    for (const auto& entry : read_exports(reader.disk(), dir, catalog))
      add_row(describe(entry), true);
  }
  report.page.table("<>>><<", std::move(rows));
  add_cost(catalog, report.page);
  if (catalog.is_empty()) report.page.line(dir, " holds no stepkeep checkpoint");
  return report;
}

}  // namespace stepkeep::cli
