#include "cli/target.hpp"
#include "format/names.hpp"
#include "policy/matching.hpp"
#include "store/checkpoint/checkpoint_reader.hpp"

namespace stepkeep::cli {
namespace {

using boost::json::array;
using boost::json::object;

/// One line of JSON, cut short if it would flood the screen. Empty for null.
std::string brief(const Json& value, std::size_t longest = 400) {
  if (value.is_null()) return "";
  const auto text = dump_json(value);
  return text.size() <= longest ? text : text.substr(0, longest) + "...";
}

/// What `ls` says of it. Only the run knows its rank, and the metrics that came after its save.
CheckpointInfo describe_in_run(const Entry& entry) {
  const auto dir = entry.path.parent_path();
  const auto is_there = [&](std::string_view name) {
    return Environment().disk.exists(dir / name);
  };
  if (std::ranges::none_of(std::array{names::lock, names::journal, names::owner}, is_there))
    return describe(entry);
  return RunReader(dir).view().describe(entry);
}

/// Adds a row for each tensor, and returns them as JSON.
array list_tensors(const std::string& item, const std::vector<Tensor>& tensors,
                   std::vector<Row>& rows) {
  array listed;
  const auto first = first_of_ties(tensors);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& tensor = tensors[i];
    const bool tied = first[i] != i;
    const auto& original = tensors[first[i]].name;
    listed.push_back(object{{"name", tensor.name},
                            {"dtype", to_string(tensor.dtype)},
                            {"shape", array(tensor.shape.begin(), tensor.shape.end())},
                            {"bytes", tensor.bytes()},
                            {"tied_to", tied ? Json(original) : Json()}});
    rows.push_back({cat(item, '.', tensor.name), cat(to_string(tensor.dtype)),
                    format_shape(tensor.shape), tied ? "" : format_bytes(tensor.bytes()),
                    tied ? cat(item, '.', original) : ""});
  }
  return listed;
}

/// Takes the large values out of `entry`, as parsing one needs many times its size in memory.
/// Returns their sizes by item.
std::map<std::string, std::string> drop_large_values(Entry& entry) {
  constexpr std::uint64_t largest = 1'000'000;
  std::map<std::string, std::string> sizes;
  for (auto& [item, record] : entry.manifest.items) {
    for (auto* parts : {&record.parts, &record.variants}) {
      for (auto& part : *parts) {
        if (part.value.empty() || entry.manifest.files.at(part.value) <= largest) continue;
        const auto bytes = entry.manifest.files.at(std::exchange(part.value, {}));
        sizes[item] = cat(format_bytes(bytes), " of JSON");
      }
    }
  }
  return sizes;
}

object list_items(Entry entry, bool needs_whole_values, Page& page) {
  constexpr std::size_t cell_width = 36;
  std::map<std::string, std::string> sizes;
  if (!needs_whole_values) sizes = drop_large_values(entry);
  CheckpointReader reader(Environment().disk, entry);
  reader.files().read_unverified();
  object items;
  std::vector<Row> item_rows{{"ITEM", "TENSORS", "NOTES", "CONTRACT", "VALUE"}};
  std::vector<Row> found_rows{{"FOUND", "VALUE"}};
  std::vector<Row> tensor_rows{{"TENSOR", "DTYPE", "SHAPE", "SIZE", "TIED TO"}};
  for (const auto& [item, record] : entry.manifest.items) {
    for (auto& [name, state] : read_parts_and_variants(reader, item)) {
      item_rows.push_back({name, cat(state.tensors.size()),
                           record.trainable_only ? "trainable only" : "",
                           brief(record.contract, cell_width),
                           state.value.is_null() ? sizes[item] : brief(state.value, cell_width)});
      if ((item == "found" || item == "found_weights") && state.value.is_object()) {
        for (const auto& each : state.value.get_object())
          found_rows.push_back(
              {cat(each.key(), name.substr(item.size())), brief(each.value(), cell_width)});
      }
      items[name] = object{{"weights", record.weights},
                           {"trainable_only", record.trainable_only},
                           {"contract", record.contract},
                           {"identity", record.identity},
                           {"value", std::move(state.value)},
                           {"tensors", list_tensors(name, state.tensors, tensor_rows)}};
    }
  }
  page.table("<><<<", std::move(item_rows));
  page.table("<<", std::move(found_rows));
  page.table("<<<><", std::move(tensor_rows));
  return items;
}

object list_other_files(const Manifest& manifest, Page& page) {
  object files;
  std::vector<Row> rows{{"OTHER FILE", "SIZE"}};
  for (const auto& file : other_files(manifest)) {
    files[file] = manifest.files.at(file);
    rows.push_back({file, format_bytes(manifest.files.at(file))});
  }
  page.table("<>", std::move(rows));
  return files;
}

}  // namespace

Report show(const Arguments& arguments) {
  const auto entry = find(arguments.path, arguments.which);
  const auto& manifest = entry.manifest;
  const auto info = describe_in_run(entry);
  Report report{.json = to_json(info)};
  report.page.facts({{"path", info.path},
                     {"step", cat(info.step)},
                     {"epoch", manifest.epoch > 0 ? cat(manifest.epoch) : ""},
                     {"tag", info.tag},
                     {"run", cat(manifest.run_id, ", generation ", info.generation)},
                     {"ranks", manifest.world_size > 1 ? cat(manifest.world_size) : ""},
                     {"created", info.created_at},
                     {"size", format_bytes(info.bytes)},
                     {"unhealthy", info.unhealthy},
                     {"shed", join(manifest.shed)},
                     {"metrics", format_metrics(info.metrics)},
                     {"contract", brief(manifest.contract)},
                     {"metadata", brief(manifest.metadata)},
                     {"progress", brief(manifest.progress)}});
  auto& json = report.json.get_object();
  json["epoch"] = manifest.epoch;
  json["run_id"] = manifest.run_id;
  json["id"] = manifest.id;
  json["parent"] = or_null(manifest.lineage.parent);
  json["world_size"] = manifest.world_size;
  json["contract"] = manifest.contract;
  json["metadata"] = manifest.metadata;
  json["progress"] = manifest.progress;
  json["items"] = list_items(entry, arguments.json, report.page);
  json["other_files"] = list_other_files(manifest, report.page);
  return report;
}

}  // namespace stepkeep::cli
