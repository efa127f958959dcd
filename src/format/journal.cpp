#include "format/journal.hpp"

#include "format/checksums.hpp"
#include "format/json.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"

namespace stepkeep {

namespace {

template <class Strings = std::set<std::string>>
Strings optional_strings(const JsonReader& list) {
  if (list.is_null()) return {};
  Strings strings;
  for (const auto& each : list.elements()) strings.insert(strings.end(), each.string());
  return strings;
}

void add_unless_empty(Json& object, std::string_view key, const auto& strings) {
  if (!strings.empty())
    object.get_object()[key] = boost::json::array(strings.begin(), strings.end());
}

}  // namespace

std::string encode_journal(const Journal& journal) {
  boost::json::array rollbacks;
  for (const auto& rollback : journal.rollbacks) {
    rollbacks.push_back({{"generation", rollback.generation},
                         {"from_generation", rollback.from_generation},
                         {"from_step", rollback.from_step},
                         {"runs", boost::json::array(rollback.runs.begin(), rollback.runs.end())},
                         {"target", or_null(rollback.target)}});
    add_unless_empty(rollbacks.back(), "set_aside", rollback.set_aside);
    add_unless_empty(rollbacks.back(), "restored", rollback.restored);
  }
  boost::json::object late_metrics;
  for (const auto& [id, metrics] : journal.late_metrics) late_metrics[id] = encode_metrics(metrics);
  Json content{
      {"forks", std::move(rollbacks)},
      {"late_metrics", std::move(late_metrics)},
      {"passed_over", boost::json::array(journal.passed_over.begin(), journal.passed_over.end())}};
  add_unless_empty(content, "returning", journal.returning);
  if (const auto& local = journal.local) {
    content.get_object()["local"] = {{"id", local->id},
                                     {"run_id", local->run_id},
                                     {"generation", local->generation},
                                     {"after", local->after}};
  }
  return dump_json_file({{"sha256", sha256(dump_json(content))}, {"content", content}});
}

Journal parse_journal(std::string_view text, std::string_view source) {
  const auto document = parse_json(text, source);
  const JsonReader root(document, source);
  const auto content = root["content"];
  if (root["sha256"].string() != sha256(dump_json(content.value()))) {
    root["sha256"].refuse("the digest of the content");
  }
  Journal journal;
  for (const auto& rollback : content["forks"].elements()) {
    journal.rollbacks.push_back(
        {.generation = rollback["generation"].counter(),
         .from_generation = rollback["from_generation"].count(),
         .from_step = rollback["from_step"].count(),
         .runs = optional_strings(rollback["runs"]),
         .target = rollback["target"].optional_string(),
         .set_aside = optional_strings<std::vector<std::string>>(rollback["set_aside"]),
         .restored = optional_strings<std::vector<std::string>>(rollback["restored"])});
  }
  journal.returning = optional_strings(content["returning"]);
  journal.passed_over = optional_strings(content["passed_over"]);
  if (const auto local = content["local"]; !local.is_null()) {
    journal.local = {local["id"].string(), local["run_id"].string(), local["generation"].counter(),
                     local["after"].string()};
    if (!names::item_name_problem(journal.local->id).empty()) local["id"].refuse("a plain name");
  }
  const auto late_metrics = content["late_metrics"];
  for (const auto& entry : late_metrics.object()) {
    journal.late_metrics.emplace(entry.key(), parse_metrics(late_metrics[entry.key()]));
  }
  return journal;
}

}  // namespace stepkeep
