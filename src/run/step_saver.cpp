#include "run/step_saver.hpp"

#include "format/keywords.hpp"
#include "format/names.hpp"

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

Manifest StepSaver::describe_state(Step step) const {
  const auto& at = run_.state.position();
  return {.step = step,
          .epoch = at.epoch,
          .folder = names::Pattern(run_.settings.name).format(step),
          .world_size = run_.ranks.rank_info().size,
          .contract = run_.contract,
          .metadata = run_.metadata,
          .progress = run_.progress,
          .metrics = at.metrics.contains(step) ? at.metrics.at(step) : Metrics{}};
}

SaveJob StepSaver::prepare(Step step, const SaveOptions& options, Occasion occasion) const {
  const auto& state = run_.state;
  state.require_savable(step, run_.items);
  require_nothing_dropped(state.position().dropped);
  const auto scope = run_.scope(options.skip, options.trainable_only);
  run_.items.require_valid(scope);
  SaveJob job{
      .manifest = describe_state(step),
      .items = run_.items.capture(scope, run_.ranks.rank_info()),
      .writers = run_.items.writers(scope),
      .is_unfinished = state.is(Lifecycle::training) && step == state.position().unfinished_step,
      .prune = occasion != Occasion::before_loading,
      .overlap = occasion == Occasion::overlapping};
  if (auto folder = chosen_folder(step, options, run_.settings); !folder.empty()) {
    job.manifest.folder = std::move(folder);
  }
  if (options.epoch.value_or(0) < 0) fail(ErrorCode::invalid_use, "the epoch is negative");
  job.manifest.epoch = options.epoch.value_or(job.manifest.epoch);
  for (const auto& [name, value] : options.metrics) job.manifest.metrics[name] = value;
  job.manifest.tag = options.tag;
  job.manifest.skipped = run_.items.skipped(scope);
  job.manifest.partial = is_partial(job, run_.items.needs(run_.scope()));
  return job;
}

/// A slice that has changed on one rank must be saved by all, or its tensor would have a hole.
void StepSaver::keep_changed_weights(const Scope& scope) {
  if (!scope.trainable_only) return;
  const auto report = [&] { return run_.items.changed_weights(scope, run_.threads()); };
  run_.items.always_save(run_.ranks.gather({"a save"}, report, [](auto of_ranks) {
    Items::WeightNames all;
    for (auto& each : of_ranks) all.merge(each);
    return all;
  }));
}

void StepSaver::settle_origin() {
  const auto& origin = run_.state.position().unsettled;
  if (!origin) return;
  run_.ranks.broadcast({"going on from a restore"},
                       [&] { engine_.history().continue_from(*origin); });
  engine_.start_over();
  run_.state.settled();
}

std::optional<Path> StepSaver::save(Step step, const SaveOptions& options, Occasion occasion,
                                    bool is_automatic) try {
  const auto waiting = run_.waiting.run();
  keep_changed_weights(run_.scope(options.skip, options.trainable_only));
  // Nothing is set aside for a save that is going to be refused.
  if (run_.state.position().unsettled) {
    run_.ranks.on_all({"a save"}, [&] { std::ignore = prepare(step, options, occasion); });
  }
  settle_origin();
  const bool is_periodic = occasion == Occasion::periodic || occasion == Occasion::overlapping;
  return engine_.save(step, is_periodic, [&] {
    auto job = prepare(step, options, occasion);
    job.manifest.is_automatic = is_automatic;
    if (!job.manifest.partial) run_.state.timed_schedule().save_began(run_.environment.now());
    return job;
  });
} catch (...) {
  run_.reporter.post_failed(step, run_.settings.dir);
  throw;
}

void StepSaver::save_locally(Occasion occasion) {
  const auto waiting = run_.waiting.run();
  const auto step = run_.state.step();
  keep_changed_weights(run_.scope());
  engine_.save_locally([&] { return prepare(step, {}, occasion); });
}

bool StepSaver::has_unsaved_step() const {
  return run_.state.is(LiveWeights::trained) && !engine_.has_saved(run_.state.step());
}

bool StepSaver::secure_step(Occasion occasion) {
  const auto step = run_.state.step();
  engine_.wait();
  if (!has_unsaved_step()) return true;
  if (run_.state.is(Phase::accumulating)) {
    run_.reporter.post({.step = step,
                        .message =
                            "saving between two micro-batches: a resume will not repeat those "
                            "that have come since this step"});
  }
  save(step, {}, occasion);
  engine_.wait();
  return engine_.has_saved(step);
}

}  // namespace stepkeep
