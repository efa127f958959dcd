#include "fail.hpp"
#include "format/dtype.hpp"
#include "format/names.hpp"
#include "run/export.hpp"
#include "run/run.hpp"

namespace stepkeep {
namespace {

bool is_keyword(const std::string& name) {
  const auto word = lowercase(name);
  return word == "latest" || word == "best" || word == "auto" || word == "never";
}

/// The folder that the caller has named, or an empty string.
std::string chosen_folder(const SaveOptions& options, const Settings& settings) {
  for (const auto& name : {options.tag, options.folder}) {
    if (name.empty()) continue;
    auto problem = names::entry_name_problem(name);
    if (is_keyword(name)) problem = "`restore` and `resume` give that word another meaning";
    if (name == settings.pointer) problem = "the pointer file has that name";
    if (!problem.empty()) {
      fail(ErrorCode::invalid_use, quote(name), " cannot name a checkpoint: ", problem);
    }
  }
  return options.folder.empty() ? options.tag : options.folder;
}

bool is_partial(const SaveJob& job, const Needs& needs) {
  Manifest outline{.skipped = job.manifest.skipped};
  for (const auto& item : job.items) outline.items[item.name].trainable_only = item.trainable_only;
  return !lacking(outline, needs).empty();
}

}  // namespace

Scope Checkpointer::Run::scope(const std::optional<std::vector<std::string>>& skip,
                               std::optional<bool> trainable_only) const {
  return {.skip = skip.value_or(settings.skip),
          .trainable_only = trainable_only.value_or(settings.trainable_only)};
}

Manifest Checkpointer::Run::describe_state(Step step) const {
  const auto known = metrics_.find(step);
  return {.step = step,
          .epoch = schedule_.epoch(),
          .folder = names::Pattern(settings.name).format(step),
          .contract = contract,
          .metadata = metadata,
          .progress = progress,
          .metrics = known != metrics_.end() ? known->second : Metrics{}};
}

void Checkpointer::Run::require_savable(Step step) const {
  const auto refuse = [&](const auto&... cause) {
    fail(ErrorCode::invalid_use, "cannot save step ", step, ": ", cause...);
  };
  if (step < 0) refuse("steps count from 0");
  if (half_restored_) refuse("a restore failed half-way, and one must succeed first");
  if (training_ && step < schedule_.step()) refuse("the run is at step ", schedule_.step());
  if (step != schedule_.step()) return;
  if (schedule_.is_disowned()) refuse("training failed, or other weights were loaded, since then");
  if (schedule_.phase() == Schedule::Phase::updating) {
    refuse("on_before_optimizer_step has begun the next update, and on_step_end has not ended it");
  }
}

Path Checkpointer::Run::save(Step step, const SaveOptions& options) {
  weights_reach(step);
  auto path = start_save(step, options, Occasion::call);
  chosen_start_.reset();
  if (training_) {
    schedule_.step_saved(step);
  } else {
    schedule_.start(step, schedule_.epoch(), environment.now());
    metrics_.erase(metrics_.begin(), metrics_.lower_bound(step));
  }
  return path;
}

Path Checkpointer::Run::start_save(Step step, const SaveOptions& options, Occasion occasion) try {
  require_savable(step);
  const auto wanted = scope(options.skip, options.trainable_only);
  items.require_valid(wanted);
  SaveJob job{
      .manifest = describe_state(step),
      .items = items.capture(wanted),
      .write_extra_files = items.writers(wanted),
      .prune = occasion != Occasion::before_loading,
      .overlap = settings.mode == Mode::overlap && occasion == Occasion::trigger && loop_fences_};
  if (auto folder = chosen_folder(options, settings); !folder.empty()) {
    job.manifest.folder = std::move(folder);
  }
  job.manifest.tag = options.tag;
  job.manifest.skipped = wanted.skip;
  job.manifest.partial = is_partial(job, items.needs(scope()));
  settle_origin();
  if (!job.manifest.partial) schedule_.save_began(environment.now());
  return saver.save(std::move(job));
} catch (...) {
  reporter.post_failed(step, settings.dir);
  throw;
}

bool Checkpointer::Run::has_unsaved_step() const {
  return schedule_.has_trained() && !saver.holds(schedule_.step());
}

bool Checkpointer::Run::secure_step(Occasion occasion) {
  saver.wait();
  if (!has_unsaved_step()) return true;
  if (schedule_.phase() == Schedule::Phase::accumulating) {
    reporter.post({.step = schedule_.step(),
                   .message = "saving between two micro-batches: a resume will not repeat those "
                              "that have come since this step"});
  }
  start_save(schedule_.step(), {}, occasion);
  saver.wait();
  return saver.holds(schedule_.step());
}

Path Checkpointer::Run::export_weights(const ExportOptions& options) {
  const auto step = schedule_.step();
  require_savable(step);
  ExportJob job{.items = items.capture({}),
                .module = options.module,
                .dtype = options.dtype.value_or(settings.export_as),
                .manifest = describe_state(step)};
  const ModulePath module(options.module);
  std::erase_if(job.items, [&](const CapturedItem& item) {
    return module.item.empty()
               ? std::ranges::none_of(item.state.tensors, is_parameter, &Tensor::role)
               : item.name != module.item;
  });
  saver.wait();
  const auto lineage = saver.lineage();
  job.manifest.run_id = lineage.run_id;
  job.manifest.generation = lineage.generation;
  return stepkeep::export_weights(std::move(job), settings, environment, reporter.inbox());
}

}  // namespace stepkeep
