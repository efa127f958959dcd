#include "weights/export.hpp"

#include <algorithm>
#include <future>
#include <limits>

#include "base/fail.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "format/safetensors.hpp"
#include "io/host_limits.hpp"
#include "policy/matching.hpp"
#include "store/catalog.hpp"
#include "store/checkpoint/checkpoint_reader.hpp"
#include "store/checkpoint/complete.hpp"
#include "store/copy_files.hpp"
#include "store/folder/folder_tier.hpp"
#include "tensor/copy.hpp"
#include "tensor/watch_reads.hpp"
#include "weights/export_values.hpp"

namespace stepkeep {
namespace {

void keep_module(ExportJob& job) {
  const auto prefix = ModulePath(job.module).prefix;
  for (auto& item : job.items) {
    auto& tensors = item.state.tensors;
    std::erase_if(tensors, [&](const Tensor& tensor) { return !tensor.name.starts_with(prefix); });
    for (auto& tensor : tensors) tensor.name.erase(0, prefix.size());
    for (const auto& [name, count] : std::exchange(item.non_finite_at_start, {})) {
      if (name.starts_with(prefix)) item.non_finite_at_start[name.substr(prefix.size())] = count;
    }
    item.state.value = nullptr;
    item.contract = item.identity = item.options = nullptr;
  }
  std::erase_if(job.items, [](const CapturedItem& item) { return item.state.tensors.empty(); });
  if (job.items.empty()) {
    fail(ErrorCode::invalid_use, "there is nothing to export: ",
         job.module.empty() ? "no item has parameters" : cat(quote(job.module), " has no tensors"));
  }
}

/// Such an adapter is one of the export's files, and none of its items.
bool is_in_folder(const std::string& item) { return item.find('/') != std::string::npos; }

bool has_private_data(Disk disk, const Entry& entry) {
  const auto& manifest = entry.manifest;
  return !manifest.contract.is_null() || !manifest.metadata.is_null() ||
         std::ranges::any_of(other_files(manifest), [&](const std::string& file) {
           if (!is_config_file(file)) return false;
           const auto text = disk.read_text(entry.path / file, limits::text_bytes);
           return without_local_paths(text) != text;
         });
}

bool holds_the_same(Disk disk, const Path& folder, const ExportJob& job) try {
  const auto entry = read_entry(disk, folder);
  if (!entry || entry->problem || has_private_data(disk, *entry)) return false;
  const auto& manifest = entry->manifest;
  const auto in_folders = std::ranges::count_if(job.items, is_in_folder, &CapturedItem::name);
  if (manifest.items.size() + in_folders != job.items.size()) return false;
  for (const auto& [name, source] : job.model.files) {
    if (!manifest.files.contains(name)) return false;
  }
  CheckpointReader reader(disk, *entry);
  const auto never = [](const Tensor&) { return false; };
  return std::ranges::all_of(job.items, [&](const CapturedItem& item) {
    const auto file = names::tensor_file(item.name);
    const bool is_file = is_in_folder(item.name);
    if (is_file ? !manifest.files.contains(file) : !manifest.items.contains(item.name))
      return false;
    const auto saved = is_file ? reader.verified_tensors(file, thread_count())
                               : reader.verified_item(item.name, thread_count()).tensors;
    const auto match = match_tensors(saved, item.state.tensors, {never, never});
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
  if (!job.model.files.contains("config.json") || job.items.size() > 1) return "";
  const auto& item = job.items[0];
  if (item.name == "model" || item.name.ends_with(adapter_item)) return "";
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

/// Whether `load_weights` needs the plan to find the model's tensors in the export.
bool needs_origin(const ExportJob& job) {
  const auto& plan = job.model.plan;
  if (job.model.recorded_plan.is_null()) return false;
  if (!plan.renamed.empty() || !plan.made.empty() || !plan.adapters.empty()) return true;
  const auto item = std::ranges::find(job.items, job.model.item, &CapturedItem::name);
  const auto is_left_out = [&](const Tensor& each) { return plan.left_out.contains(each.name); };
  return item != job.items.end() &&
         std::ranges::count_if(item->state.tensors, is_left_out) < std::ssize(plan.left_out);
}

void write_model_files(const ExportJob& job, Disk disk, const Path& staged) {
  const auto& model = job.model;
  for (const auto& [name, file] : model.files) {
    const auto source = job.model_folder / file;
    disk.ensure_folder((staged / name).parent_path());
    if (is_config_file(name)) {
      const auto text = disk.read_text(source, limits::text_bytes);
      disk.write_file(staged / name, without_local_paths(text));
    } else {
      copy_file(disk, source, staged / name).close();
    }
  }
  if (!needs_origin(job)) return;
  auto origin = model.recorded_plan.as_object();
  origin["item"] = model.item;
  disk.write_file(staged / export_origin_file, dump_json(origin));
}

Entry write_and_publish(ExportJob job, Settings settings, Disk disk) {
  begin_writing(job);
  const auto index = index_for_config(job);
  const auto is_adapter = [](const CapturedItem& item) {
    return item.name.ends_with(adapter_item);
  };
  settings.on_nan = OnNan::ignore;  // `prepare_values` has judged.
  settings.verify = Verify::sha256;
  // That index and PEFT each know of only one file.
  const bool is_uncut = !index.empty() || std::ranges::any_of(job.items, is_adapter);
  if (is_uncut) settings.max_shard_bytes = std::numeric_limits<std::int64_t>::max();
  auto plan = plan_for(job.items, settings, is_uncut ? 1 : lanes_of(settings));
  std::erase_if(plan.items, [](const auto& item) { return is_in_folder(item.first); });
  const Entry entry{.path = job.destination, .name = job.manifest.folder, .manifest = job.manifest};
  return FolderTier::publish_export(disk, entry.path, settings.commit, [&](const Path& staged) {
    if (!index.empty()) disk.write_file(staged / names::index_file("model"), index);
    write_model_files(job, disk, staged);
    for (const auto& item : job.items) {
      if (is_in_folder(item.name)) disk.ensure_folder((staged / item.name).parent_path());
    }
    SliceIndexes none;
    Draft draft(disk, staged, entry, settings);
    draft.add({write_at_once(std::move(plan), settings, disk, staged)}, none);
    draft.adopt_files(thread_count(settings.threads));
    return std::move(draft).complete(none);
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

/// It copies nothing that the program may have put keys, hosts or paths in.
Manifest export_manifest(const Manifest& source, const Path& destination) {
  const auto name = destination.filename().string();
  if (const auto problem = names::entry_name_problem(name); !problem.empty()) {
    fail(ErrorCode::invalid_use, "cannot export to ", destination, ": ", problem);
  }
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
          .metrics = source.metrics};
}

}  // namespace

ModulePath::ModulePath(const std::string& module) : item(module.substr(0, module.find('.'))) {
  if (item.size() < module.size()) prefix = module.substr(item.size() + 1) + '.';
}

Contribution write_at_once(CheckpointPlan plan, Settings settings, Disk disk, const Path& folder) {
  plan.digest_chunks = false;  // Other tools have no use for them.
  settings.mode = Mode::sync;
  StagingBuffer buffer;
  CheckpointWriter writer(std::move(plan), settings, buffer);
  auto writing = std::async(std::launch::async, [&] { return writer.write(disk, folder); });
  writer.pipeline().snapshot();
  return writing.get();
}

Path export_weights(ExportJob job, Settings settings, const Environment& environment,
                    const Listener& report) {
  const auto began = environment.now();
  const auto disk = environment.disk;
  keep_module(job);
  const bool free_to_name = job.destination.empty();
  const auto wanted = free_to_name ? default_destination(job, settings.dir) : job.destination;
  job.manifest = export_manifest(job.manifest, wanted);
  require_no_step_name(disk, wanted);
  const auto kept_wide = prepare_values(job, thread_count(settings.threads));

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
  const auto entry = write_and_publish(std::move(job), std::move(settings), disk);

  report(
      {Event::Kind::exported, step, place, "", entry.manifest.bytes(), environment.now() - began});
  if (!kept_wide.empty()) {
    report(
        {Event::Kind::warning, step, place,
         cat("these keep their dtype, as rounding would make values infinite: ", join(kept_wide))});
  }
  return place;
}

}  // namespace stepkeep
