#include "weights/export_source.hpp"

#include <algorithm>
#include <limits>

#include "base/fail.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "io/host_limits.hpp"
#include "store/checkpoint/checkpoint_reader.hpp"
#include "store/checkpoint/tensor_files.hpp"
#include "weights/rearrange.hpp"

namespace stepkeep {
namespace {

using TensorNames = std::set<std::string>;

/// Puts PEFT's adapters together, each with all that was trained beside them. PEFT loads whatever
/// an adapter's file holds under a name of the model.
class AdapterBuilder {
 public:
  using ReadTensors = std::function<std::vector<Tensor>(const std::string& file)>;

  /// `optimized` is asked only where there is no plan to say what was trained.
  AdapterBuilder(ModelDescription& model, const CapturedItem& item,
                 const std::function<TensorNames()>& optimized)
      : model_(model), item_(item) {
    for (const auto& tensor : item.state.tensors) tensors_.emplace(tensor.name, &tensor);
    trained_ = model.recorded_plan.is_null() ? outside_adapters(optimized()) : planned();
  }

  CapturedItem build(const std::string& folder, const ReadTensors& read) {
    auto names = model_.plan.adapters.at(folder);
    CapturedItem adapter{.name = folder + adapter_item, .state = {}};
    auto& tensors = adapter.state.tensors;
    if (const auto file = model_.files.extract(names::tensor_file(adapter.name))) {
      tensors = read(file.mapped());
    } else {
      // PEFT looks for each name by itself, so none may be a mere tie.
      for (const auto& [name, own] : names) tensors.emplace_back(untied(take(own))).name = name;
    }
    TensorNames held;
    for (auto& tensor : tensors) {
      tensor.role = Role::parameter;
      held.insert(tensor.name);
    }
    for (const auto& own : trained_) {
      const auto name = model_.plan.prefix + own;
      if (held.contains(name)) continue;
      tensors.emplace_back(take(own)).name = name;
      names.emplace(name, own);
    }
    for (const auto& tensor : tensors) {
      const auto own = names.contains(tensor.name) ? names.at(tensor.name) : tensor.name;
      if (item_.non_finite_at_start.contains(own))
        adapter.non_finite_at_start[tensor.name] = item_.non_finite_at_start.at(own);
    }
    return adapter;
  }

  [[nodiscard]] bool has_used_the_item() const { return has_used_the_item_; }

 private:
  const Tensor& take(const std::string& name) {
    if (!tensors_.contains(name)) {
      fail(ErrorCode::state_mismatch, "cannot export the adapter: ", quote(name),
           " was not saved. ", "Export from the program, or from a save without trainable_only");
    }
    has_used_the_item_ = true;
    return *tensors_.at(name);
  }

  /// An item without its unchanged frozen weights also shows those that were frozen after a change.
  [[nodiscard]] TensorNames planned() const {
    const auto& plan = model_.plan;
    TensorNames trained;
    for (const auto& [name, tensor] : tensors_) {
      if (plan.trained.contains(name) || (item_.trainable_only && !plan.left_out.contains(name)))
        trained.insert(name);
    }
    for (const auto& [folder, names] : plan.adapters) {
      for (const auto& [name, own] : names) trained.erase(own);
    }
    return trained;
  }

  /// PEFT puts an adapter's name into the names of its tensors.
  [[nodiscard]] TensorNames outside_adapters(TensorNames names) const {
    std::erase_if(names, [&](const std::string& name) {
      return !tensors_.contains(name) ||
             std::ranges::any_of(model_.plan.adapters, [&](const auto& adapter) {
               const auto& [folder, published] = adapter;
               const auto word = folder.empty() ? "default" : folder.substr(0, folder.size() - 1);
               const auto is_it = [&](const auto& each) { return each.second == name; };
               return (name + '.').find(cat('.', word, '.')) != std::string::npos ||
                      std::ranges::any_of(published, is_it);
             });
    });
    return names;
  }

  ModelDescription& model_;
  const CapturedItem& item_;
  std::map<std::string, const Tensor*> tensors_;
  TensorNames trained_;
  bool has_used_the_item_ = false;
};

/// Returns whether the export has tensors of the model's item.
bool add_adapters(ExportJob& job, const AdapterBuilder::ReadTensors& read,
                  const std::function<TensorNames()>& optimized) {
  auto& model = job.model;
  const auto item = std::ranges::find(job.items, model.item, &CapturedItem::name);
  if (model.plan.adapters.empty() || item == job.items.end()) return true;
  AdapterBuilder builder(model, *item, optimized);
  std::vector<CapturedItem> adapters;
  adapters.reserve(model.plan.adapters.size());
  for (const auto& [folder, names] : model.plan.adapters)
    adapters.push_back(builder.build(folder, read));
  const bool keeps_item = job.items.size() > 1 || !model.is_adapted();
  const bool has_used_the_item = keeps_item || builder.has_used_the_item();
  if (!keeps_item) job.items.clear();
  std::ranges::move(adapters, std::back_inserter(job.items));
  return has_used_the_item;
}

/// The parameters that the optimizer has updated. None if it cannot be read.
TensorNames optimized_in(Disk disk, const Entry& entry) {
  TensorNames names;
  if (!entry.manifest.items.contains("optimizer")) return names;
  best_effort([&] {
    const auto saved = CheckpointReader(disk, entry).item("optimizer");
    for (const auto& each : saved.value.at("state").as_object()) names.emplace(each.key());
  });
  return names;
}

void verify_for_export(const ExportJob& job, CheckpointFiles& files,
                       std::vector<std::string> names) {
  const auto& manifest = files.entry().manifest;
  std::uint64_t bytes = 0;
  for (const auto& name : names) bytes += manifest.files.at(name);
  files.verify(std::move(names), thread_count(),
               job.begin_stage(cat("verifying step ", manifest.step), bytes));
}

/// An unhealthy checkpoint does not tell what has diverged, so nothing that is not finite passes.
void mark_as_saved(CapturedItem& item, const Entry& entry, const TensorNames& nan_at_start) {
  mark_as_healthy_when_saved(item, nan_at_start);
  if (!entry.is_healthy()) item.non_finite_at_start.clear();
}

/// Its files are not verified yet.
CapturedItem open_item(CheckpointReader& reader, const std::string& name) {
  const auto& record = reader.entry().manifest.items.at(name);
  if (record.owners().size() > 1) refuse_several_owners(name, record.sharing);
  CapturedItem item{.name = name,
                    .state = reader.item(name, record.parts.at(0).owner),
                    .trainable_only = record.trainable_only};
  mark_as_saved(item, reader.entry(), record.nan_at_start);
  return item;
}

/// An export has its published names and files already. They are all taken as they are.
void take_files_of_export(ExportJob& job, CheckpointReader& reader) {
  const auto& manifest = reader.entry().manifest;
  if (job.items.size() < manifest.items.size()) return;
  for (const auto& file : other_files(manifest)) {
    if (!file.ends_with(names::tensor_file(adapter_item))) {
      if (!names::is_index_file(file)) job.model.files.emplace(file, file);
      continue;
    }
    auto& adapter = job.items.emplace_back();
    adapter.name = Path(file).replace_extension();
    adapter.state.tensors = reader.verified_tensors(file, thread_count());
    mark_as_saved(adapter, reader.entry(), {});
  }
}

}  // namespace

void mark_as_healthy_when_saved(CapturedItem& item, const std::set<std::string>& nan_at_start) {
  constexpr auto any = std::numeric_limits<std::uint64_t>::max();
  item.non_finite_at_start.clear();
  for (auto& tensor : item.state.tensors) {
    tensor.role = Role::parameter;  // It also marks the item as weights in the export.
    item.non_finite_at_start[tensor.name] = {.nans = nan_at_start.contains(tensor.name) ? any : 0,
                                             .infinities = any};
  }
}

void refuse_several_owners(const std::string& item, Sharing sharing) {
  fail(ErrorCode::unsupported, "cannot export ", item_label(item), ": it is saved ",
       to_string(sharing), ", and only slices say how parts are joined");
}

void read_for_export(ExportJob& job, Disk disk, const Entry& entry, const Listener& report) {
  const ModulePath module(job.module);
  const auto items =
      job.module.empty() ? items_with_weights(entry.manifest) : std::vector{module.item};
  CheckpointReader reader(disk, entry);
  auto& files = reader.files();
  job.items.clear();
  for (const auto& name : items) {
    if (entry.manifest.items.contains(name)) job.items.push_back(open_item(reader, name));
  }
  auto of_items = files.take_used();

  job.model_folder = entry.path;
  if (module.prefix.empty() && entry.manifest.is_export) {
    take_files_of_export(job, reader);
  } else if (module.prefix.empty()) {
    job.model = describe_model(other_files(entry.manifest), items, [&](const std::string& file) {
      files.verify({file}, 1);
      return files.use(file)->read_all(limits::text_bytes);
    });
  }
  const auto read_adapter = [&](const std::string& file) {
    verify_for_export(job, files, {file});
    return reader.verified_tensors(file, thread_count());
  };
  const auto optimized = [&] {
    if (entry.is_shed()) {
      report({.step = entry.step(),
              .path = entry.path,
              .message =
                  "only its shed optimizer told what was trained beside the adapters, so the "
                  "export lacks any such weights"});
    }
    return optimized_in(disk, entry);
  };
  if (add_adapters(job, read_adapter, optimized))
    verify_for_export(job, files, std::move(of_items));
  for (const auto& [name, file] : job.model.files) files.verify({file}, 1);
  for (const auto& item : job.items) {
    if (!item.trainable_only) continue;
    report({.step = entry.step(),
            .path = entry.path,
            .message = cat(quote(item.name), " was saved without its frozen parameters")});
  }
}

void describe_live_model(ExportJob& job, Disk disk, const Path& folder) {
  if (!ModulePath(job.module).prefix.empty()) return;
  std::vector<std::string> items;
  items.reserve(job.items.size());
  for (const auto& item : job.items) items.push_back(item.name);
  job.model_folder = folder;
  job.model = describe_model(
      disk.walk(folder, Links::follow).files, items,
      [&](const std::string& file) { return disk.read_text(folder / file, limits::text_bytes); });
}

void add_live_adapters(ExportJob& job, Disk disk) {
  const auto open = [&](const std::string& file) {
    return std::make_shared<const InputFile>(disk.open(job.model_folder / file));
  };
  add_adapters(
      job, [&](const std::string& file) { return read_tensors(file, open); },
      [] { return TensorNames(); });
}

}  // namespace stepkeep
