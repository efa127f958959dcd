#include <boost/json/value_from.hpp>
#include <boost/json/value_to.hpp>
#include "fail.hpp"
#include "format/dtype.hpp"
#include "format/keywords.hpp"
#include "format/names.hpp"
#include "run/export.hpp"
#include "run/run.hpp"

namespace stepkeep {
namespace {

/// The folder that the caller has named, or an empty string.
std::string chosen_folder(Step step, const SaveOptions& options, const Settings& settings) {
  const names::Pattern pattern(settings.name);
  auto folder = options.folder.empty() ? options.tag : options.folder;
  for (const auto& name : {options.tag, options.folder}) {
    if (name.empty()) continue;
    auto problem = names::entry_name_problem(name);
    if (keyword_of(name) != Keyword::none)
      problem = "`restore` and `resume` give that word another meaning";
    // A tag would keep that step from its folder for good.
    if (!options.tag.empty() && name == folder && pattern.matches(name) &&
        name != pattern.format(step)) {
      problem = "it is the folder of another step";
    }
    if (name == settings.pointer) problem = "the pointer file has that name";
    if (!problem.empty()) {
      fail(ErrorCode::invalid_use, quote(name), " cannot name a checkpoint: ", problem);
    }
  }
  return folder;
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
          .world_size = team.seat().size,
          .contract = contract,
          .metadata = metadata,
          .progress = progress,
          .metrics = known != metrics_.end() ? known->second : Metrics{}};
}

void Checkpointer::Run::require_savable(Step step) const {
  const auto refuse = [&](const auto&... cause) {
    fail(ErrorCode::invalid_use, "cannot save step ", step, ": ", cause...);
  };
  require_all_restored();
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
  const auto path = start_save(step, options, Occasion::call);
  if (!path)
    fail(ErrorCode::invalid_use, "cannot save step ", step, ": a callback has failed in it");
  has_begun_ = has_written_ = true;
  chosen_start_.reset();
  if (training_) {
    schedule_.step_saved(step);
  } else {
    schedule_.start(step, schedule_.epoch(), environment.now());
    metrics_.erase(metrics_.begin(), metrics_.lower_bound(step));
  }
  return *path;
}

SaveJob Checkpointer::Run::prepare_save(Step step, const SaveOptions& options, Occasion occasion) {
  require_savable(step);
  const auto wanted = scope(options.skip, options.trainable_only);
  items.require_valid(wanted);
  SaveJob job{
      .manifest = describe_state(step),
      .items = items.capture(wanted, team.seat()),
      .writers = items.writers(wanted),
      .is_unfinished = training_ && step == schedule_.step() && schedule_.is_unfinished(),
      .prune = occasion != Occasion::before_loading,
      .overlap = settings.mode == Mode::overlap && occasion == Occasion::trigger && loop_fences_};
  if (auto folder = chosen_folder(step, options, settings); !folder.empty()) {
    job.manifest.folder = std::move(folder);
  }
  job.manifest.tag = options.tag;
  job.manifest.skipped = wanted.skip;
  job.manifest.partial = is_partial(job, items.needs(scope()));
  return job;
}

/// A slice that has changed on one rank must be saved by all, or its tensor would have a hole.
void Checkpointer::Run::keep_changed_weights(const Scope& wanted) {
  if (!wanted.trainable_only) return;
  const auto report = [&] {
    return Team::Report{.facts = boost::json::value_from(items.changed_weights(wanted, threads()))};
  };
  const auto unite = [](const std::vector<Json>& of_ranks) {
    Items::WeightNames all;
    for (const auto& each : of_ranks) all.merge(boost::json::value_to<Items::WeightNames>(each));
    return Team::to_all(boost::json::value_from(all));
  };
  items.always_save(boost::json::value_to<Items::WeightNames>(team.meet("a save", report, unite)));
}

std::optional<Path> Checkpointer::Run::start_save(Step step, const SaveOptions& options,
                                                  Occasion occasion) try {
  keep_changed_weights(scope(options.skip, options.trainable_only));
  // Nothing is set aside for a save that is going to be refused.
  if (unsettled_) team.all("a save", [&] { prepare_save(step, options, occasion); });
  settle_origin();
  return saver.save([&] {
    auto job = prepare_save(step, options, occasion);
    if (!job.manifest.partial) schedule_.save_began(environment.now());
    return job;
  });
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
  ExportJob job{.items = {},
                .module = options.module,
                .dtype = options.dtype.value_or(settings.export_as),
                .manifest = describe_state(step)};
  const auto choose_items = [&] {
    require_savable(step);
    job.items = items.capture({}, team.seat());
    const ModulePath module(options.module);
    std::erase_if(job.items, [&](const CapturedItem& item) {
      return module.item.empty()
                 ? std::ranges::none_of(item.state.tensors, is_parameter, &Tensor::role)
                 : item.name != module.item;
    });
    return Team::Report{.facts = std::ranges::all_of(job.items, &CapturedItem::is_common)};
  };
  saver.wait();
  const bool main_has_all =
      team.meet("export_weights", choose_items,
                [](const auto& have_all) {
                  return Team::to_all(std::ranges::count(have_all, Json(false)) == 0);
                })
          .as_bool();
  // No rank gathers what the others hold. It is read back from this step's checkpoint.
  if (!main_has_all && !secure_step(Occasion::call)) saver.throw_unresolved();

  const auto place = team.lead("export_weights", {{"step", step}}, [&] {
    const auto disk = environment.disk;
    if (!main_has_all) {
      const auto source = without_fallback(find(read_catalog(disk, settings.dir), cat(step)));
      job.items = read_weight_items(disk, source, options.module, reporter.inbox());
    }
    const auto lineage = saver.keeper().lineage();
    job.manifest.run_id = lineage.run_id;
    job.manifest.generation = lineage.generation;
    auto rules = settings;
    if (!main_has_all) rules.on_nan = OnNan::ignore;  // Files record no roles to judge by.
    return Json(stepkeep::export_weights(std::move(job), rules, environment, reporter.inbox())
                    .filename()
                    .native());
  });
  return settings.dir / names::exports / std::string_view(place.as_string());
}

}  // namespace stepkeep
