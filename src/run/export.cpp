#include "run/export.hpp"

#include <algorithm>
#include <future>
#include <limits>
#include <map>
#include <ranges>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "format/json.hpp"
#include "format/limits.hpp"
#include "format/model_files.hpp"
#include "format/names.hpp"
#include "format/safetensors.hpp"
#include "policy/resume.hpp"
#include "run/warm_start.hpp"
#include "store/catalog.hpp"
#include "store/folder_tier.hpp"
#include "transfer/checkpoint_reader.hpp"
#include "transfer/checkpoint_writer.hpp"
#include "transfer/complete.hpp"
#include "transfer/convert.hpp"
#include "transfer/copy.hpp"
#include "transfer/watch_reads.hpp"

namespace stepkeep {
namespace {

using Converters = std::map<std::string, std::shared_ptr<const Converter>>;

void keep_module(ExportJob& job) {
  const auto prefix = ModulePath(job.module).prefix;
  for (auto& item : job.items) {
    auto& tensors = item.state.tensors;
    std::erase_if(tensors, [&](const Tensor& tensor) { return !tensor.name.starts_with(prefix); });
    for (auto& tensor : tensors) tensor.name.erase(0, prefix.size());
    item.state.value = nullptr;
    item.contract = item.options = nullptr;
  }
  std::erase_if(job.items, [](const CapturedItem& item) { return item.state.tensors.empty(); });
  if (job.items.empty()) {
    fail(ErrorCode::invalid_use, "there is nothing to export: ",
         job.module.empty() ? "no item has parameters" : cat(quote(job.module), " has no tensors"));
  }
}

/// Tied tensors share one Converter, and so stay tied.
Converters convert(std::vector<CapturedItem>& items, ExportType type) {
  Converters converters;
  if (type == ExportType::none) return converters;
  const auto dtype = type == ExportType::bf16 ? DType::bf16 : DType::f16;
  for (auto& item : items) {
    auto& tensors = item.state.tensors;
    const auto first = first_of_ties(tensors);
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (!is_convertible(tensors[i].dtype) || tensors[i].dtype == dtype) continue;
      auto& converter = converters[cat(item.name, '.', tensors[first[i]].name)];
      if (!converter) converter = std::make_shared<Converter>(tensors[i], dtype);
      tensors[i] = Converter::view(tensors[i], converter);
    }
  }
  return converters;
}

bool holds_the_same(Disk disk, const Path& folder, const ExportJob& job) try {
  const auto& items = job.items;
  const auto entry = read_entry(disk, folder);
  if (!entry || entry->manifest.items.size() != items.size()) return false;
  for (const auto& [name, source] : job.files) {
    if (!entry->manifest.files.contains(name)) return false;
  }
  CheckpointReader reader(disk, *entry);
  const auto never = [](const Tensor&) { return false; };
  return std::ranges::all_of(items, [&](const CapturedItem& item) {
    if (!entry->manifest.items.contains(item.name)) return false;
    const auto saved = reader.verified_item(item.name, thread_count());
    const auto match = match_tensors(saved.tensors, item.state.tensors, {never, never});
    return match.must_be_equal.empty() && std::ranges::all_of(match.copies, [](const auto& pair) {
             return have_equal_bytes(*pair.first, *pair.second);
           });
  });
} catch (const Error& error) {
  if (error.code() != ErrorCode::state_mismatch && !is_damage(error.code())) throw;
  return false;
}

Path default_destination(const ExportJob& job, const Path& dir) {
  auto name = job.manifest.folder;
  if (!job.module.empty()) name += cat('-', job.module);
  if (job.dtype != ExportType::none) name += job.dtype == ExportType::bf16 ? "-bf16" : "-f16";
  return dir / names::exports / name;
}

/// `from_pretrained` looks for weights under the name "model". Another item gets an index by it.
std::string index_for_config(const ExportJob& job) {
  if (!job.files.contains("config.json") || job.items.size() > 1) return "";
  const auto& item = job.items[0];
  if (item.name == "model" || item.name == adapter_item) return "";
  safetensors::WeightMap weight_map;
  for (const auto& tensor : item.state.tensors)
    weight_map.emplace(tensor.name, names::tensor_file(item.name));
  return safetensors::encode_index(weight_map, total_bytes(item.state.tensors));
}

void begin_writing(ExportJob& job) {
  std::uint64_t bytes = 0;
  for (const auto& item : job.items) bytes += distinct_bytes(item.state.tensors);
  const auto progress = job.begin_stage("writing", bytes);
  if (!progress) return;
  for (auto& item : job.items) watch_reads(item.state.tensors, progress);
}

Entry write_and_publish(ExportJob job, Settings settings, Disk disk) {
  begin_writing(job);
  const auto index = index_for_config(job);
  if (!index.empty() || job.items[0].name == adapter_item) {  // Each names a single file.
    settings.max_shard_bytes = std::numeric_limits<std::int64_t>::max();
  }
  StagingBuffer buffer;
  auto plan = plan_for(std::move(job.items), settings, lanes_of(settings));
  plan.digest_chunks = false;  // An export is for other tools.
  CheckpointWriter writer(std::move(plan), settings, buffer);
  Entry entry{.path = job.destination, .name = job.manifest.folder, .manifest = job.manifest};
  return FolderTier::publish_export(disk, entry.path, settings.commit, [&](const Path& staged) {
    if (!index.empty()) disk.write_file(staged / names::index_file("model"), index);
    for (const auto& [name, source] : job.files) {
      disk.ensure_folder((staged / name).parent_path());
      std::ignore = disk.copy_file(source, staged / name);
    }
    auto writing = std::async(std::launch::async, [&] { return writer.write(disk, staged); });
    writer.pipeline().snapshot();
    SliceIndexes none;
    add_contributions(entry, {writing.get()}, none);
    adopt_files(disk, staged, entry, thread_count(settings.threads));
    return complete_checkpoint(disk, staged, entry, none, settings);
  });
}

/// In a run folder, a name that differs from a checkpoint's only in its digits would block a step.
void require_no_step_name(Disk disk, const Path& destination) {
  if (!disk.exists(destination.parent_path() / names::lock) || disk.exists(destination)) return;
  const auto shape_of = [](std::string name) {
    std::ranges::replace_if(name, [](char c) { return c >= '0' && c <= '9'; }, '0');
    return name;
  };
  for (const auto& entry : read_catalog(disk, destination.parent_path()).history) {
    if (!entry.manifest.tag.empty() || shape_of(entry.name) != shape_of(destination.filename()))
      continue;
    fail(ErrorCode::invalid_use, "cannot export to ", destination,
         ": the run may need that name for a step");
  }
}

Manifest export_manifest(const Manifest& source, const Path& destination) {
  const auto name = destination.filename().string();
  if (const auto problem = names::entry_name_problem(name); !problem.empty()) {
    fail(ErrorCode::invalid_use, "cannot export to ", destination, ": ", problem);
  }
  // The tag keeps the retention of earlier releases away from an export in a run folder.
  return {.id = names::random_id(),
          .run_id = source.run_id,
          .generation = source.generation,
          .step = source.step,
          .epoch = source.epoch,
          .folder = name,
          .tag = name,
          .created_at = timestamp_now(),
          .partial = true,
          .is_export = true,
          .contract = source.contract,
          .metadata = source.metadata,
          .metrics = source.metrics};
}

/// Sets the job's files. Returns the adapter's weights if they stand in for the items.
std::optional<std::string> choose_files(ExportJob& job, const std::vector<std::string>& items,
                                        const Path& folder, const std::vector<std::string>& files) {
  if (!ModulePath(job.module).prefix.empty()) return {};
  auto chosen = choose_model_files(files, items);
  const auto adapter = chosen.extract(names::tensor_file(adapter_item));
  for (const auto& item : items) chosen.erase(names::tensor_file(item));
  if (adapter && items.size() > 1) chosen.insert({adapter.key(), adapter.mapped()});
  for (const auto& [name, file] : chosen) job.files.emplace(name, folder / file);
  if (!adapter || items.size() > 1) return {};
  return adapter.mapped();
}

CapturedItem adapter_of(std::vector<Tensor> tensors) {
  for (auto& tensor : tensors) tensor.role = Role::parameter;
  return {.name = adapter_item, .state = {.tensors = std::move(tensors)}};
}

/// Turns the only item into the adapter, if the job's files say how.
void rename_to_adapter(ExportJob& job, Disk disk) {
  const auto file = job.files.extract(adapter_names_file);
  if (!file || job.items.size() != 1) return;
  const auto document = parse_json(disk.read_text(file.mapped(), limits::text_bytes), file.key());
  const JsonReader names(document, file.key());
  std::map<std::string_view, const Tensor*> by_name;
  for (const auto& tensor : job.items[0].state.tensors) by_name[tensor.name] = &tensor;
  std::vector<Tensor> tensors;
  for (const auto& name : names.object()) {
    const auto found = by_name.find(names[name.key()].string());
    if (found == by_name.end()) names[name.key()].refuse("a saved tensor");
    tensors.emplace_back(*found->second).name = name.key();
  }
  job.items = {adapter_of(std::move(tensors))};
}

void verify_files(const ExportJob& job, CheckpointFiles& files, std::vector<std::string> names) {
  const auto& manifest = files.entry().manifest;
  std::uint64_t bytes = 0;
  for (const auto& name : names) bytes += manifest.files.at(name);
  files.verify(std::move(names), thread_count(),
               job.begin_stage(cat("verifying step ", manifest.step), bytes));
}

CapturedItem read_item(const ExportJob& job, Disk disk, const Entry& entry, const std::string& name,
                       const Listener& report) {
  const auto& record = entry.manifest.items.at(name);
  if (record.owners().size() > 1) {
    fail(ErrorCode::unsupported, "cannot export ", item_label(name), " of ", entry.path,
         ": it is saved ", to_string(record.sharing), ", and only slices say how parts are joined");
  }
  CheckpointReader reader(disk, entry);
  auto state = reader.item(name, record.parts[0].owner);
  verify_files(job, reader.files(), reader.files().take_used());
  // Files record no roles. This one marks the item as weights in the export too.
  for (auto& tensor : state.tensors) tensor.role = record.weights ? Role::parameter : Role::other;
  if (record.trainable_only) {
    report({.step = entry.step(),
            .path = entry.path,
            .message = cat(quote(name), " was saved without its frozen parameters")});
  }
  return {.name = name, .state = std::move(state), .trainable_only = record.trainable_only};
}

}  // namespace

ModulePath::ModulePath(const std::string& module) : item(module.substr(0, module.find('.'))) {
  if (item.size() < module.size()) prefix = module.substr(item.size() + 1) + '.';
}

void read_for_export(ExportJob& job, Disk disk, const Entry& entry, const Listener& report) {
  std::vector<std::string> items;
  for (const auto& [name, record] : entry.manifest.items) {
    if (job.module.empty() ? record.weights : name == ModulePath(job.module).item)
      items.push_back(name);
  }
  const auto adapter = choose_files(job, items, entry.path, other_files(entry.manifest));
  CheckpointReader reader(disk, entry);
  for (const auto& [name, source] : job.files)
    reader.files().verify({source.lexically_relative(entry.path)}, 1);
  job.items.clear();
  if (adapter) {
    verify_files(job, reader.files(), {*adapter});
    job.items.push_back(adapter_of(reader.verified_tensors(*adapter, thread_count())));
    return;
  }
  for (const auto& name : items) job.items.push_back(read_item(job, disk, entry, name, report));
  rename_to_adapter(job, disk);
}

void add_model_files(ExportJob& job, Disk disk, const Path& folder) {
  std::vector<std::string> items;
  items.reserve(job.items.size());
  for (const auto& item : job.items) items.push_back(item.name);
  const auto adapter = choose_files(job, items, folder, disk.walk(folder, Links::follow).files);
  rename_to_adapter(job, disk);
  if (!adapter) return;
  if (auto weights = read_weight_files(disk, folder / *adapter, adapter_item, thread_count()))
    job.items = {adapter_of(std::move(weights->tensors))};
}

Path export_weights(ExportJob job, Settings settings, const Environment& environment,
                    const Listener& report) {
  const auto began = environment.now();
  const auto disk = environment.disk;
  keep_module(job);
  const auto converters = convert(job.items, job.dtype);
  const bool free_to_name = job.destination.empty();
  const auto wanted = free_to_name ? default_destination(job, settings.dir) : job.destination;
  job.manifest = export_manifest(job.manifest, wanted);
  require_no_step_name(disk, wanted);

  const auto step = job.manifest.step;
  auto place = wanted;
  for (int copy = 2; disk.exists(place); ++copy) {
    if (holds_the_same(disk, place, job)) {
      report({Event::Kind::skipped, step, place, "an equal export is there already"});
      return place;
    }
    if (!free_to_name) fail(ErrorCode::already_exists, place, " exists; export to another folder");
    place = cat(wanted, '.', copy);
  }
  job.destination = place;
  job.manifest.folder = place.filename();
  settings.mode = Mode::sync;
  const auto entry = write_and_publish(std::move(job), settings, disk);

  report(
      {Event::Kind::exported, step, place, "", entry.manifest.bytes(), environment.now() - began});
  std::vector<std::string> overflowed;
  for (const auto& [name, converter] : converters) {
    if (converter->overflowed()) overflowed.push_back(name);
  }
  if (!overflowed.empty()) {
    report({Event::Kind::warning, step, place,
            cat("values overflow to infinity in ", join(overflowed))});
  } else if (!entry.is_healthy()) {
    report({Event::Kind::warning, step, place, why_unfit(entry, {})});
  }
  return place;
}

}  // namespace stepkeep
