#include "weights/live_export.hpp"

#include "format/names.hpp"
#include "ranks/assignments.hpp"
#include "ranks/same_folder.hpp"
#include "save/written_files.hpp"
#include "store/checkpoint/tensor_files.hpp"
#include "tensor/slices.hpp"
#include "weights/export_source.hpp"
#include "weights/export_values.hpp"

namespace stepkeep {
namespace {

/// Gives the main rank the whole of the items that are spread over the ranks. No rank has the
/// memory to gather them, so each writes its share into a scratch folder. No checkpoint serves
/// instead, as the weights may have been replaced since any save.
class SpreadItems {
 public:
  SpreadItems(const Settings& settings, Disk disk, Coordinator& ranks, Step step)
      : settings_(settings), disk_(disk), ranks_(ranks), step_(step) {}
  SpreadItems(const SpreadItems&) = delete;
  SpreadItems& operator=(const SpreadItems&) = delete;
  ~SpreadItems() {
    if (ranks_.is_main() && !folder_.empty()) best_effort([&] { disk_.remove_scratch(folder_); });
  }

  /// Collective. The main rank's `items` then read from the folder, for as long as this lives.
  void join(std::vector<CapturedItem>& items) {
    std::vector<CapturedItem> spread;
    for (auto& item : items) {
      item.state.value = nullptr;
      if (!item.is_common()) spread.push_back(item);
    }
    assign_parts(spread);
    const auto parent = settings_.dir / names::exports;
    const auto make_folder = [&] {
      disk_.ensure_private_folder(folder_ = parent / names::scratch());
      return folder_.filename().string();
    };
    folder_ = parent / ranks_.broadcast({"export_weights"}, make_folder);
    ranks_.gather(
        {"export_weights"}, [&] { return write(std::move(spread)); },
        [&](const std::vector<Parts>& of_ranks) {
          for (auto& item : items) {
            if (!item.is_common()) read(item, of_ranks);
          }
        });
  }

 private:
  /// By item: the file that a rank has written, and the tensors that had NaN at the start there.
  using Parts = std::map<std::string, std::pair<std::string, std::set<std::string>>>;

  void assign_parts(std::vector<CapturedItem>& spread) {
    const auto divide_among = [&](const std::vector<Holdings>& all) {
      for (const auto& item : spread) {
        for (const auto& each : all) {
          if (each.items.at(item.name).owner != all[0].items.at(item.name).owner)
            refuse_several_owners(item.name, item.sharing);
        }
      }
      return assign(all);
    };
    const auto assigned = ranks_.scatter(
        {"export_weights", {{"items", item_terms(spread)}}},
        [&] { return holdings_of(spread, ranks_.rank_info()); }, divide_among);
    for (auto& item : spread) item.assignment = assigned.items.at(item.name);
  }

  [[nodiscard]] Parts write(std::vector<CapturedItem> spread) const {
    require_visible(disk_, folder_);
    auto settings = settings_;
    settings.on_nan = OnNan::flag;
    auto plan = plan_for(std::move(spread), settings, lanes_of(settings, ranks_.host_share()),
                         ranks_.rank_info());
    if (plan.files.empty()) return {};
    const auto written = write_at_once(std::move(plan), settings, disk_, folder_);
    if (!written.unhealthy.empty()) refuse_diverged(step_, written.unhealthy);
    disk_.sync_folder(folder_);
    Parts parts;
    for (const auto& [name, record] : written.items)
      parts[name] = {record.parts.at(0).tensors, record.nan_at_start};
    return parts;
  }

  void read(CapturedItem& item, const std::vector<Parts>& of_ranks) const {
    const auto open = [&](const std::string& file) {
      std::ignore = disk_.appears(folder_ / file);
      return std::make_shared<const InputFile>(disk_.open_lazily(folder_ / file));
    };
    std::vector<Tensor> slices;
    std::set<std::string> nan_at_start;
    for (const auto& parts : of_ranks) {
      if (!parts.contains(item.name)) continue;
      const auto& [file, with_nan] = parts.at(item.name);
      if (!file.empty()) std::ranges::move(read_tensors(file, open), std::back_inserter(slices));
      nan_at_start.insert(with_nan.begin(), with_nan.end());
    }
    item.state.tensors = join_slices(std::move(slices), item_label(item.name));
    mark_as_healthy_when_saved(item, nan_at_start);
  }

  const Settings& settings_;
  Disk disk_;
  Coordinator& ranks_;
  Step step_;
  Path folder_;
};

/// Has the writers fill `written`, and sets the job's model to what their files describe.
void describe_by_writers(ExportJob& job, const Items& items, const Settings& settings, Disk disk,
                         std::optional<WrittenFiles>& written) {
  const auto writers = items.writers(scope_of(settings));
  if (writers.empty()) return;
  written.emplace(disk, disk.is_open_to_writers(settings.dir)
                            ? settings.dir / names::exports
                            : std::filesystem::temp_directory_path());
  for (const auto& [write, sharing] : writers) {
    if (sharing == Sharing::replicated) write(written->folder());
  }
  describe_live_model(job, disk, written->folder());
}

/// The item that the export replaces by its adapters, if there is one, and the tensors of it that
/// the plan names.
std::pair<std::string, std::set<std::string>> planned_for_adapters(const ExportJob& job) {
  const auto& model = job.model;
  if (model.recorded_plan.is_null() || !model.is_adapted() || job.items.size() > 1) return {};
  auto names = model.plan.trained;
  for (const auto& [folder, published] : model.plan.adapters) {
    for (const auto& [name, own] : published) names.insert(own);
  }
  return {model.item, std::move(names)};
}

/// Leaves out the frozen weights that have not changed since the start, but for the `wanted` ones.
void drop_unchanged_weights(const Items& items, const RankInfo& rank_info, CapturedItem& item,
                            std::set<std::string> wanted) {
  for (const auto& each : items.capture({.trainable_only = true}, rank_info)) {
    if (each.name != item.name) continue;
    for (const auto& tensor : each.state.tensors) wanted.insert(tensor.name);
  }
  const auto is_unwanted = [&](const Tensor& tensor) { return !wanted.contains(tensor.name); };
  item.trainable_only = std::erase_if(item.state.tensors, is_unwanted) > 0;
}

}  // namespace

bool exports_only_adapters(const Items& items, const std::vector<CapturedItem>& live,
                           const Settings& settings, Disk disk) {
  ExportJob job;
  std::ranges::copy_if(live, std::back_inserter(job.items), &CapturedItem::is_weights);
  std::optional<WrittenFiles> written;
  describe_by_writers(job, items, settings, disk, written);
  return !planned_for_adapters(job).first.empty();
}

Path export_live_weights(Items& items, Manifest manifest, const ExportOptions& options,
                         const Settings& settings, const Environment& environment,
                         Coordinator& ranks, Reporter& reporter) {
  const auto step = manifest.step;
  ExportJob job{.module = options.module,
                .dtype = options.dtype.value_or(settings.export_as),
                .manifest = std::move(manifest)};
  const bool is_spread = ranks.any({"export_weights"}, [&] {
    job.items = items.capture({}, ranks.rank_info());
    const ModulePath module(options.module);
    std::erase_if(job.items, [&](const CapturedItem& item) {
      return module.item.empty() ? !item.is_weights() : item.name != module.item;
    });
    return !std::ranges::all_of(job.items, &CapturedItem::is_common);
  });

  // What the writers give now may be newer than any checkpoint.
  std::optional<WrittenFiles> written;
  const auto adapted = ranks.broadcast({"export_weights", {{"step", step}}}, [&] {
    describe_by_writers(job, items, settings, environment.disk, written);
    return planned_for_adapters(job);
  });
  if (!adapted.first.empty()) {
    items.keep_changed_weights({.trainable_only = true}, ranks);
    ranks.on_all({"export_weights"}, [&] {
      drop_unchanged_weights(items, ranks.rank_info(), job.items.at(0), adapted.second);
    });
  }
  SpreadItems spread(settings, environment.disk, ranks, step);
  if (is_spread) spread.join(job.items);

  const auto name = ranks.broadcast({"export_weights"}, [&] {
    add_live_adapters(job, environment.disk);
    return export_weights(std::move(job), settings, environment, reporter.inbox())
        .filename()
        .string();
  });
  return settings.dir / names::exports / name;
}

}  // namespace stepkeep
