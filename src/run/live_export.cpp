// `Checkpointer::export_weights`: an export of the live state.

#include "format/names.hpp"
#include "ranks/assignments.hpp"
#include "ranks/same_folder.hpp"
#include "run/step_saver.hpp"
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
  SpreadItems(RunContext& run, Step step) : run_(run), step_(step) {}
  SpreadItems(const SpreadItems&) = delete;
  SpreadItems& operator=(const SpreadItems&) = delete;
  ~SpreadItems() {
    if (run_.ranks.is_main() && !folder_.empty())
      best_effort([&] { run_.disk.remove_scratch(folder_); });
  }

  /// Collective. The main rank's `items` then read from the folder, for as long as this lives.
  void join(std::vector<CapturedItem>& items) {
    std::vector<CapturedItem> spread;
    for (auto& item : items) {
      item.state.value = nullptr;
      if (!item.is_common()) spread.push_back(item);
    }
    assign_parts(spread);
    const auto parent = run_.settings.dir / names::exports;
    const auto make_folder = [&] {
      run_.disk.ensure_private_folder(folder_ = parent / names::scratch());
      return folder_.filename().string();
    };
    folder_ = parent / run_.ranks.broadcast({"export_weights"}, make_folder);
    run_.ranks.gather(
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
    const auto assigned = run_.ranks.scatter(
        {"export_weights", {{"items", item_terms(spread)}}},
        [&] { return holdings_of(spread, run_.ranks.rank_info()); }, divide_among);
    for (auto& item : spread) item.assignment = assigned.items.at(item.name);
  }

  [[nodiscard]] Parts write(std::vector<CapturedItem> spread) const {
    if (!names::is_address(folder_)) require_visible(run_.disk, folder_);
    auto settings = run_.settings;
    settings.on_nan = OnNan::flag;
    auto plan = plan_for(std::move(spread), settings, lanes_of(settings, run_.host_share),
                         run_.ranks.rank_info());
    if (plan.files.empty()) return {};
    const auto written = write_at_once(std::move(plan), settings, run_.disk, folder_);
    if (!written.unhealthy.empty()) refuse_diverged(step_, written.unhealthy);
    run_.disk.sync_folder(folder_);
    Parts parts;
    for (const auto& [name, record] : written.items)
      parts[name] = {record.parts.at(0).tensors, record.nan_at_start};
    return parts;
  }

  void read(CapturedItem& item, const std::vector<Parts>& of_ranks) const {
    const auto open = [&](const std::string& file) {
      std::ignore = run_.disk.appears(folder_ / file);
      return std::make_shared<const InputFile>(run_.disk.open_lazily(folder_ / file));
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

  RunContext& run_;
  Step step_;
  Path folder_;
};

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
void drop_unchanged_weights(RunContext& run, CapturedItem& item, std::set<std::string> wanted) {
  for (const auto& each : run.items.capture({.trainable_only = true}, run.ranks.rank_info())) {
    if (each.name != item.name) continue;
    for (const auto& tensor : each.state.tensors) wanted.insert(tensor.name);
  }
  const auto is_unwanted = [&](const Tensor& tensor) { return !wanted.contains(tensor.name); };
  item.trainable_only = std::erase_if(item.state.tensors, is_unwanted) > 0;
}

}  // namespace

Path StepSaver::export_weights(const ExportOptions& options) {
  const auto step = run_.state.step();
  const auto& settings = run_.settings;
  ExportJob job{.module = options.module,
                .dtype = options.dtype.value_or(settings.export_as),
                .manifest = describe_state(step)};
  engine_.wait();
  const bool is_spread = run_.ranks.any({"export_weights"}, [&] {
    run_.state.require_savable(step, run_.items);
    job.items = run_.items.capture({}, run_.ranks.rank_info());
    const ModulePath module(options.module);
    std::erase_if(job.items, [&](const CapturedItem& item) {
      return module.item.empty() ? !item.is_weights() : item.name != module.item;
    });
    return !std::ranges::all_of(job.items, &CapturedItem::is_common);
  });

  // What the writers give now may be newer than any checkpoint.
  std::optional<WrittenFiles> written;
  const auto adapted = run_.ranks.broadcast({"export_weights", {{"step", step}}}, [&] {
    if (const auto writers = run_.items.writers(run_.scope()); !writers.empty()) {
      written.emplace(run_.disk, Disk::is_open_to_writers(settings.dir)
                                     ? settings.dir / names::exports
                                     : std::filesystem::temp_directory_path());
      for (const auto& [write, sharing] : writers) {
        if (sharing == Sharing::replicated) write(written->folder());
      }
      describe_live_model(job, run_.disk, written->folder());
    }
    return planned_for_adapters(job);
  });
  if (!adapted.first.empty()) {
    keep_changed_weights({.trainable_only = true});
    run_.ranks.on_all({"export_weights"},
                      [&] { drop_unchanged_weights(run_, job.items.at(0), adapted.second); });
  }
  SpreadItems spread(run_, step);
  if (is_spread) spread.join(job.items);

  const auto name = run_.ranks.broadcast({"export_weights"}, [&] {
    add_live_adapters(job, run_.disk);
    engine_.history().label(job.manifest);
    return stepkeep::export_weights(std::move(job), settings, run_.environment,
                                    run_.reporter.inbox())
        .filename()
        .string();
  });
  engine_.update_mirror();
  return settings.dir / names::exports / name;
}

}  // namespace stepkeep
