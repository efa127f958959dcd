#include <array>
#include <ctime>

#include "cli/target.hpp"

namespace stepkeep::cli {
namespace {

/// In the largest unit that fits, such as "5m".
std::string age_of(const std::string& created_at) {
  std::tm utc{};
  if (::strptime(created_at.c_str(), "%FT%T", &utc) == nullptr) return "";
  const auto seconds = std::time(nullptr) - ::timegm(&utc);
  constexpr std::array units{std::pair(86'400, 'd'), std::pair(3'600, 'h'), std::pair(60, 'm')};
  for (const auto& [length, letter] : units) {
    if (seconds >= length) return cat(seconds / length, letter);
  }
  return cat(std::max<std::time_t>(seconds, 0), 's');  // The writer's clock may be ahead.
}

std::string notes_on(const CheckpointInfo& info, bool is_export) {
  std::vector<std::string> notes;
  if (info.latest) notes.emplace_back("latest");
  if (info.best) notes.emplace_back("best");
  if (is_export) notes.emplace_back("export");
  if (!is_export && !info.tag.empty()) notes.push_back(cat("tag ", info.tag));
  if (info.set_aside) notes.emplace_back("set aside");
  if (!info.unhealthy.empty()) notes.push_back(cat("unhealthy: ", info.unhealthy));
  if (!info.damage.empty()) notes.push_back(cat("unreadable: ", info.damage));
  return join(notes);
}

}  // namespace

Report ls(const Arguments& arguments) {
  RunReader reader(arguments.path);
  const auto& dir = reader.path();
  const auto run = view_run(reader);
  const auto& catalog = run.catalog();
  Report report{.json = boost::json::array()};
  std::vector<Row> rows{{"NAME", "STEP", "AGE", "SIZE", "METRICS", "NOTES"}};
  const auto add_row = [&](const CheckpointInfo& info, bool is_export) {
    report.fine &= info.damage.empty() || info.set_aside;
    rows.push_back({info.path.lexically_relative(dir), format_step(info.step),
                    age_of(info.created_at), info.damage.empty() ? format_bytes(info.bytes) : "",
                    format_metrics(info.metrics), notes_on(info, is_export)});
  };
  for (const auto& info : run.describe()) {
    report.json.get_array().push_back(to_json(info));
    add_row(info, false);
  }
  // Scripts take each element of the JSON array for a checkpoint.
  if (!arguments.json) {
    for (const auto& entry : read_exports(reader.disk(), dir, catalog))
      add_row(describe(entry), true);
  }
  report.page.table("<>>><<", std::move(rows));
  if (catalog.is_empty()) report.page.line(dir, " holds no stepkeep checkpoint");
  return report;
}

}  // namespace stepkeep::cli
