#include "weights/exported_names.hpp"

#include <algorithm>

#include "format/limits.hpp"
#include "format/names.hpp"
#include "store/catalog.hpp"
#include "weights/model_files.hpp"
#include "weights/rearrange.hpp"

namespace stepkeep {
namespace {

Json read_origin(CheckpointReader& reader) {
  if (!reader.entry().manifest.files.contains(export_origin_file)) return {};
  reader.files().verify({export_origin_file}, 1);
  return parse_json(reader.files().use(export_origin_file)->read_all(limits::text_bytes),
                    export_origin_file);
}

/// Null if `folder` has none.
Json read_origin(Disk disk, const Path& folder) {
  if (!disk.exists(folder / export_origin_file)) return {};
  if (const auto entry = read_entry(disk, folder)) {
    CheckpointReader reader(disk, *entry);
    return read_origin(reader);
  }
  return parse_json(disk.read_text(folder / export_origin_file, limits::text_bytes),
                    export_origin_file);
}

/// The plan by which the weights were laid out, if any.
std::optional<ExportPlan> plan_of(Disk disk, const Weights& weights, const std::string& item,
                                  const Json& assumed_plan) {
  const auto& source = weights.source;
  const auto& parts = weights.record.parts;
  const bool is_file =
      names::is_tensor_file(source.native()) || names::is_index_file(source.native());
  const auto document = read_origin(disk, is_file ? source.parent_path() : source);
  if (document.is_null()) {
    if (assumed_plan.is_null() || !parts.empty()) return std::nullopt;
    return parse_export_plan({assumed_plan, "export_plan"});
  }
  const JsonReader origin(document, export_origin_file);
  // A file of an export says whose it is, whichever item has been asked for.
  auto file = is_file ? source.filename().native() : item;
  if (!parts.empty()) file = parts[0].tensors;
  const auto planned = origin["item"].string();
  const bool is_planned = file.substr(0, file.find('.')) == planned ||
                          names::index_of_shard(file) == names::index_file(planned);
  return is_planned ? std::optional(parse_export_plan(origin)) : std::nullopt;
}

}  // namespace

void use_model_names(Disk disk, Weights& weights, const std::string& item,
                     const std::function<std::vector<Tensor>()>& wanted, const Json& assumed_plan) {
  const auto found = plan_of(disk, weights, item, assumed_plan);
  if (!found || !found->adapters.empty()) return;
  const auto& plan = *found;

  auto own = from_published(weights.tensors, plan);
  std::set<std::string> only_published;
  for (const auto& tensor : weights.tensors) only_published.insert(tensor.name);
  for (const auto& tensor : own) only_published.erase(tensor.name);
  const auto is_published = [&](const Tensor& each) { return only_published.contains(each.name); };
  if (std::ranges::none_of(wanted(), is_published)) weights.tensors = std::move(own);
  weights.does_without = [left_out = plan.left_out](const Tensor& live) {
    return left_out.contains(live.name);
  };
}

std::optional<Weights> read_exported_adapters(CheckpointReader& reader, std::size_t threads) {
  const auto origin = read_origin(reader);
  if (origin.is_null()) return {};
  const auto plan = parse_export_plan({origin, export_origin_file});
  if (plan.adapters.empty()) return {};
  Weights weights{.source = reader.entry().path, .tensors = {}};
  std::set<std::string> taken;  // What was trained beside the adapters is in the file of each.
  for (const auto& [folder, names] : plan.adapters) {
    const auto file = names::tensor_file(folder + adapter_item);
    if (!reader.entry().manifest.files.contains(file)) return {};
    for (auto& tensor : reader.verified_tensors(file, threads)) {
      if (names.contains(tensor.name)) {
        tensor.name = names.at(tensor.name);
      } else if (tensor.name.starts_with(plan.prefix)) {
        tensor.name.erase(0, plan.prefix.size());
      }
      if (taken.insert(tensor.name).second) weights.tensors.push_back(std::move(tensor));
    }
  }
  weights.does_without = [](const Tensor& live) { return live.role != Role::parameter; };
  return weights;
}

}  // namespace stepkeep
