#include "format/manifest.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <ctime>

#include <boost/json/value_from.hpp>
#include "base/fail.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

using Object = boost::json::object;

constexpr std::string_view format_prefix = "stepkeep/";
constexpr auto sharing_names =
    std::to_array<std::string_view>({"replicated", "per_rank", "per_position", "partitioned"});

std::optional<std::int64_t> optional_positive(const JsonReader& field) {
  if (field.is_null()) return std::nullopt;
  if (field.count() == 0) field.refuse("a whole number from 1 up");
  return field.count();
}

std::optional<double> optional_span(const JsonReader& field) {
  if (field.is_null()) return std::nullopt;
  if (std::isnan(field.number()) || field.number() <= 0) field.refuse("a number above 0");
  return field.number();
}

std::string optional_entry_name(const JsonReader& field) {
  auto name = field.optional_string();
  if (!name.empty() && !names::entry_name_problem(name).empty()) field.refuse("a plain name");
  return name;
}

Json encode_retention(const Retention& rules) {
  return {{"keep_last", or_null(rules.keep_last)},
          {"keep_best", or_null(rules.keep_best)},
          {"keep_every_steps", or_null(rules.keep_every_steps)},
          {"keep_every_seconds", or_null(rules.keep_every_seconds)},
          {"keep_full_last", or_null(rules.keep_full_last)},
          {"best_metric", or_null(rules.best_metric)},
          {"best_mode", rules.best_mode == BestMode::max ? "max" : "min"}};
}

Retention parse_retention(const JsonReader& rules) {
  return {.keep_last = optional_positive(rules["keep_last"]),
          .keep_best = optional_positive(rules["keep_best"]),
          .keep_every_steps = optional_positive(rules["keep_every_steps"]),
          .best_metric = rules["best_metric"].optional_string(),
          .best_mode = rules["best_mode"].string() == "max" ? BestMode::max : BestMode::min,
          .keep_every_seconds = optional_span(rules["keep_every_seconds"]),
          .keep_full_last = optional_positive(rules["keep_full_last"])};
}

SavingCost parse_cost(const JsonReader& cost) {
  if (cost.is_null()) return {};
  return {.saves = cost["saves"].counter(),
          .bytes = static_cast<std::uint64_t>(cost["bytes"].counter()),
          .waited_seconds = cost["waited_seconds"].number(),
          .durable_seconds = cost["durable_seconds"].number()};
}

Object encode_part(const ItemPart& part, std::size_t number) {
  Object record;
  if (std::cmp_not_equal(part.rank, number)) record["rank"] = part.rank;
  if (part.owner != 0) record["owner"] = part.owner;
  if (!part.tensors.empty()) record["tensors"] = part.tensors;
  if (!part.value.empty()) record["value"] = part.value;
  if (!part.without.empty()) record["without"] = part.without;
  return record;
}

Json encode_item(const ItemRecord& item) {
  boost::json::array parts;
  for (const auto& part : item.parts) parts.push_back(encode_part(part, parts.size()));
  auto record = parts.size() == 1 ? parts[0].get_object() : Object{{"parts", parts}};
  boost::json::array variants;
  for (const auto& variant : item.variants) variants.push_back(encode_part(variant, 0));
  if (!variants.empty()) record["variants"] = std::move(variants);
  if (item.sharing != Sharing::replicated) record["sharing"] = to_string(item.sharing);
  if (item.sliced) record["sliced"] = true;
  if (!item.slice_index.empty()) record["slice_index"] = item.slice_index;
  if (item.weights) record["weights"] = true;
  if (item.optimizer) record["optimizer"] = true;
  if (item.trainable_only) record["trainable_only"] = true;
  if (!item.frozen_weights.empty()) {
    record["frozen_weights"] = boost::json::value_from(item.frozen_weights);
  }
  if (!item.nan_at_start.empty())
    record["nan_at_start"] = boost::json::value_from(item.nan_at_start);
  if (!item.contract.is_null()) record["contract"] = item.contract;
  if (!item.identity.is_null()) record["identity"] = item.identity;
  if (!item.options.is_null()) record["options"] = item.options;
  return record;
}

std::string listed_file(const JsonReader& field, const Manifest& manifest) {
  auto file = field.optional_string();
  if (!file.empty() && !manifest.files.contains(file)) field.refuse("one of the files");
  return file;
}

ItemPart parse_part(const JsonReader& part, std::int64_t number, const Manifest& manifest) {
  return {.owner = part["owner"].is_null() ? 0 : part["owner"].count(),
          .tensors = listed_file(part["tensors"], manifest),
          .value = listed_file(part["value"], manifest),
          .rank = part["rank"].is_null() ? number : part["rank"].count(),
          .without = listed_file(part["without"], manifest)};
}

Sharing parse_sharing(const JsonReader& field) {
  if (field.is_null()) return Sharing::replicated;
  const auto* found = std::ranges::find(sharing_names, field.string());
  if (found == sharing_names.end())
    field.refuse("replicated, per_rank, per_position or partitioned");
  return static_cast<Sharing>(found - sharing_names.begin());
}

ItemRecord parse_item(const JsonReader& item, const Manifest& manifest) {
  ItemRecord record{.sharing = parse_sharing(item["sharing"]),
                    .sliced = item["sliced"].flag(),
                    .weights = item["weights"].flag(),
                    .optimizer = item["optimizer"].flag(),
                    .trainable_only = item["trainable_only"].flag(),
                    .contract = item["contract"].value(),
                    .identity = item["identity"].value(),
                    .options = item["options"].value(),
                    .slice_index = listed_file(item["slice_index"], manifest)};
  if (const auto fingerprints = item["frozen_weights"]; !fingerprints.is_null()) {
    for (const auto& each : fingerprints.object()) {
      record.frozen_weights.emplace(each.key(), fingerprints[each.key()].string());
    }
  }
  if (const auto tensors = item["nan_at_start"]; !tensors.is_null()) {
    for (const auto& name : tensors.elements()) record.nan_at_start.insert(name.string());
  }
  // Each part has a rank and files of its own, so a forged list cannot multiply the reading.
  std::set<std::string> tensor_files;
  for (const auto& part : item["parts"].is_null() ? std::vector{item} : item["parts"].elements()) {
    const auto& file =
        record.parts.emplace_back(parse_part(part, std::ssize(record.parts), manifest)).tensors;
    if (!file.empty() && !tensor_files.insert(file).second) part.refuse("a file of its own");
  }
  if (record.parts.empty()) item["parts"].refuse("at least one part");
  if (const auto variants = item["variants"]; !variants.is_null()) {
    for (const auto& variant : variants.elements()) {
      const auto& file = record.variants.emplace_back(parse_part(variant, 0, manifest)).tensors;
      if (!file.empty() && !tensor_files.insert(file).second) variant.refuse("a file of its own");
    }
  }
  return record;
}

/// For a manifest without the field `export`. A partial save also says what it has left out.
bool is_unmarked_export(const Manifest& manifest) {
  const auto is_trainable_only = [](const auto& item) { return item.second.trainable_only; };
  return manifest.partial && !manifest.tag.empty() && manifest.skipped.empty() &&
         std::ranges::none_of(manifest.items, is_trainable_only);
}

}  // namespace

std::string format_name() { return cat(format_prefix, format_version); }

std::int64_t require_known_format(const JsonReader& field, std::string_view source) {
  const auto format = field.string();
  const auto version = format.starts_with(format_prefix)
                           ? parse_digits(format.substr(format_prefix.size())).value_or(0)
                           : 0;
  if (version < 1) field.refuse(format_name());
  if (version > format_version) {
    fail(ErrorCode::newer_format, source, " has format version ", version,
         ", and this stepkeep reads up to ", format_version, "; upgrade stepkeep");
  }
  return version;
}

std::set<std::int64_t> ItemRecord::owners() const {
  std::set<std::int64_t> found;
  for (const auto& part : parts) found.insert(part.owner);
  return found;
}

std::string item_label(const std::string& name) { return cat("the item ", quote(name)); }

std::string_view to_string(Sharing sharing) {
  return sharing_names.at(static_cast<std::size_t>(sharing));
}

std::uint64_t Manifest::bytes() const {
  std::uint64_t total = 0;
  for (const auto& [name, size] : files) total += size;
  return total;
}

std::vector<std::string> items_with_weights(const Manifest& manifest) {
  const auto has_tensors = [](const ItemPart& part) { return !part.tensors.empty(); };
  std::vector<std::string> items;
  for (const auto& [name, record] : manifest.items) {
    // The flag may be off for a model of plain arrays.
    if (record.weights || (name == names::model && std::ranges::any_of(record.parts, has_tensors)))
      items.push_back(name);
  }
  return items;
}

std::map<std::string, const ItemPart*> files_of_items(const Manifest& manifest) {
  std::map<std::string, const ItemPart*> named;
  for (const auto& [name, item] : manifest.items) {
    named.emplace(item.slice_index, nullptr);
    for (const auto& part : item.parts) {
      for (const auto& file : {part.tensors, part.value})
        named.emplace(file, item.parts.size() > 1 ? &part : nullptr);
    }
    for (const auto& variant : item.variants) {
      for (const auto& file : {variant.tensors, variant.value, variant.without})
        named.emplace(file, &variant);
    }
  }
  named.erase("");
  std::map<std::string, const ItemPart*> all;
  for (const auto& [file, size] : manifest.files) {
    const std::string digested(names::without_digests_suffix(file));
    const auto found =
        named.find(named.contains(digested) ? digested : names::index_of_shard(digested));
    if (found != named.end()) all.emplace(file, found->second);
  }
  return all;
}

std::vector<std::string> other_files(const Manifest& manifest) {
  const auto of_items = files_of_items(manifest);
  std::vector<std::string> others;
  for (const auto& [file, size] : manifest.files) {
    if (!of_items.contains(file)) others.push_back(file);
  }
  return others;
}

std::string encode_manifest(const Manifest& manifest) {
  Object items;
  for (const auto& [name, item] : manifest.items) items[name] = encode_item(item);
  Object files;
  for (const auto& [name, size] : manifest.files) files[name] = size;
  return dump_json_file(
      {{"format", format_name()},
       {"id", manifest.id},
       {"parent", or_null(manifest.lineage.parent)},
       {"run_id", manifest.run_id},
       {"generation", manifest.generation},
       {"lineage", encode_lineage(manifest.lineage)},
       {"step", manifest.step},
       {"epoch", manifest.epoch},
       {"folder", manifest.folder},
       {"tag", or_null(manifest.tag)},
       {"created_at", manifest.created_at},
       {"world_size", manifest.world_size},
       {"partial", manifest.partial},
       {"export", manifest.is_export},
       {"automatic", manifest.is_automatic},
       {"mid_epoch", manifest.is_mid_epoch},
       {"skipped", boost::json::array(manifest.skipped.begin(), manifest.skipped.end())},
       {"unhealthy", or_null(manifest.unhealthy)},
       {"contract", manifest.contract},
       {"metadata", manifest.metadata},
       {"progress", manifest.progress},
       {"metrics", encode_metrics(manifest.metrics)},
       {"retention", encode_retention(manifest.retention)},
       {"pointer", or_null(manifest.pointer)},
       {"mirror", or_null(manifest.mirror)},
       {"cost", encode_cost(manifest.cost)},
       {"items", std::move(items)},
       {"files", std::move(files)}});
}

bool looks_like_manifest(std::string_view text) {
  return text.find(cat('"', format_prefix)) != std::string_view::npos &&
         text.find("\"run_id\"") != std::string_view::npos;
}

Manifest parse_manifest(std::string_view text, std::string_view source) {
  const auto document = parse_json(text, source);
  const JsonReader root(document, source);
  Manifest manifest{.version = require_known_format(root["format"], source),
                    .id = root["id"].string(),
                    .run_id = root["run_id"].string(),
                    .generation = root["generation"].counter(),
                    .lineage = parse_lineage(root["parent"], root["lineage"]),
                    .step = root["step"].count(),
                    .epoch = root["epoch"].counter(),
                    .folder = optional_entry_name(root["folder"]),
                    .tag = root["tag"].optional_string(),
                    .created_at = root["created_at"].string(),
                    .world_size = root["world_size"].count(),
                    .partial = root["partial"].flag(),
                    .is_automatic = root["automatic"].flag(),
                    .is_mid_epoch = root["mid_epoch"].flag(),
                    .unhealthy = root["unhealthy"].optional_string(),
                    .contract = root["contract"].value(),
                    .metadata = root["metadata"].value(),
                    .progress = root["progress"].value(),
                    .metrics = parse_metrics(root["metrics"]),
                    .retention = parse_retention(root["retention"]),
                    .pointer = optional_entry_name(root["pointer"]),
                    .mirror = root["mirror"].optional_string(),
                    .cost = parse_cost(root["cost"])};
  for (const auto& name : root["skipped"].elements()) manifest.skipped.push_back(name.string());
  if (const auto shed = root["shed"]; !shed.is_null()) {
    for (const auto& name : shed.elements()) manifest.shed.push_back(name.string());
  }
  const auto files = root["files"];
  for (const auto& file : files.object()) {
    if (!names::is_inner_path(file.key())) files[file.key()].refuse("a path inside the checkpoint");
    manifest.files.emplace(file.key(), files[file.key()].count());
  }
  const auto items = root["items"];
  for (const auto& item : items.object()) {
    if (!names::item_name_problem(item.key()).empty()) items[item.key()].refuse("a plain name");
    manifest.items.emplace(item.key(), parse_item(items[item.key()], manifest));
  }
  manifest.is_export =
      root["export"].is_null() ? is_unmarked_export(manifest) : root["export"].flag();
  return manifest;
}

Json encode_cost(const SavingCost& cost) {
  if (cost.saves == 0) return nullptr;
  const auto to_microseconds = [](double seconds) { return std::round(seconds * 1e6) / 1e6; };
  return {{"saves", std::min(cost.saves, limits::counter)},
          {"bytes", std::min<std::uint64_t>(cost.bytes, limits::counter)},
          {"waited_seconds", to_microseconds(cost.waited_seconds)},
          {"durable_seconds", to_microseconds(cost.durable_seconds)}};
}

Json encode_metrics(const Metrics& metrics) {
  Object object;
  for (const auto& [name, value] : metrics) object[name] = value;
  return object;
}

Metrics parse_metrics(const JsonReader& object) {
  Metrics metrics;
  for (const auto& entry : object.object()) {
    metrics.emplace(entry.key(), object[entry.key()].number());
  }
  return metrics;
}

std::optional<double> seconds_of(const std::string& timestamp) {
  std::tm utc{};
  const char* rest = ::strptime(timestamp.c_str(), "%Y-%m-%dT%T.", &utc);
  if (rest == nullptr) return std::nullopt;
  const auto microseconds = parse_digits(std::string_view(rest).substr(0, 6)).value_or(0);
  return static_cast<double>(::timegm(&utc)) + 1e-6 * static_cast<double>(microseconds);
}

}  // namespace stepkeep
