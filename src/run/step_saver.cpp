#include "run/step_saver.hpp"

#include "format/keywords.hpp"
#include "format/names.hpp"
#include "weights/live_export.hpp"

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

void StepSaver::training_began(std::vector<CapturedItem>& live) {
  unchanged_.start_over();
  unchanged_.mark(live, !ranks_.is_alone());
  exports_.training_began(items_, live);
}

std::optional<Path> StepSaver::save(Step step, const SaveOptions& options, Occasion occasion,
                                    bool is_automatic) try {
  const auto stalled = saves_.stall.run();
  // Nothing is set aside for a save that is going to be refused.
  if (state_.position().pending_origin)
    ranks_.on_all({"a save"}, [&] { std::ignore = capture(step, options, occasion); });
  continue_history_from_restore();
  saves_.queue.wait();
  if (exports_.may_be_exporting(step) && options.tag.empty() && options.folder.empty())
    saves_.queue.wait_with_exports();
  const bool is_exported = exports_.is_due(step) && !options.skip && options.trainable_only != true;
  auto chosen = options;
  if (is_exported && exports_.needs_frozen_weights()) chosen.trainable_only = false;
  auto job = job_for(step, chosen, occasion);
  job.manifest.is_automatic = is_automatic;
  if (is_exported)
    job.after_commit = [this, step](const Published& save) { exports_.committed(step, save); };
  if (!job.failure && !job.manifest.partial) state_.timed_schedule().save_began(environment_.now());
  return saves_.home.save(std::move(job));
} catch (...) {
  reporter_.post_failed(step, settings_.dir);
  throw;
}

void StepSaver::save_locally(Occasion occasion) {
  const auto stalled = saves_.stall.run();
  saves_.local.wait_for_turn();
  auto* memory = saves_.home.is_using_memory() ? nullptr : &saves_.queue.memory();
  saves_.local.save(job_for(state_.step(), {}, occasion), memory);
}

Manifest StepSaver::describe_state(Step step) const {
  const auto& at = state_.position();
  return {.step = step,
          .epoch = at.epoch,
          .folder = names::Pattern(settings_.name).format(step),
          .world_size = ranks_.rank_info().size,
          .is_mid_epoch = at.is_mid_epoch,
          .contract = annotations_.contract,
          .metadata = annotations_.metadata,
          .progress = annotations_.progress,
          .metrics = at.metrics.contains(step) ? at.metrics.at(step) : Metrics{}};
}

SaveJob StepSaver::capture(Step step, const SaveOptions& options, Occasion occasion) const {
  state_.require_savable(step, items_);
  require_nothing_dropped(state_.position().dropped);
  const auto scope = scope_of(settings_, options.skip, options.trainable_only);
  items_.require_valid(scope);
  SaveJob job{
      .manifest = describe_state(step),
      .items = items_.capture(scope, ranks_.rank_info()),
      .writers = items_.writers(scope),
      .is_unfinished = state_.is(Lifecycle::training) && step == state_.position().unfinished_step,
      .prunes = occasion != Occasion::before_loading,
      .overlaps = occasion == Occasion::overlapping};
  if (auto folder = chosen_folder(step, options, settings_); !folder.empty()) {
    job.manifest.folder = std::move(folder);
  }
  if (options.epoch.value_or(0) < 0) fail(ErrorCode::invalid_use, "the epoch is negative");
  job.manifest.epoch = options.epoch.value_or(job.manifest.epoch);
  // A loop that reports no epochs, and saves by itself, knows best where one ends.
  if (occasion == Occasion::chosen && (options.epoch || !reports_epochs()))
    job.manifest.is_mid_epoch = false;
  for (const auto& [name, value] : options.metrics) job.manifest.metrics[name] = value;
  job.manifest.tag = options.tag;
  job.manifest.skipped = items_.skipped(scope);
  job.manifest.partial = is_partial(job, items_.needs(scope_of(settings_)));
  return job;
}

SaveJob StepSaver::try_capture(Step step, const SaveOptions& options, Occasion occasion) const {
  SaveJob job{.manifest = {.step = step}};
  try {
    job = capture(step, options, occasion);
  } catch (...) {
    job.failure = std::current_exception();
  }
  job.is_periodic = occasion == Occasion::periodic || occasion == Occasion::overlapping;
  return job;
}

SaveJob StepSaver::job_for(Step step, const SaveOptions& options, Occasion occasion) {
  const auto scope = scope_of(settings_, options.skip, options.trainable_only);
  auto job = try_capture(step, options, occasion);
  if (scope.trainable_only &&
      ranks_.any({"a save"}, [&] { return leaves_out_changed_weights(job); })) {
    items_.keep_changed_weights(scope, ranks_);
    job = try_capture(step, options, occasion);
  }
  try {
    unchanged_.mark(job.items, !ranks_.is_alone());
  } catch (...) {
    job.failure = std::current_exception();
  }
  return job;
}

bool StepSaver::leaves_out_changed_weights(SaveJob& job) const {
  auto weights = items_.take_left_out(job.items);
  if (!weights) return true;
  // A save that is called off is made up for at a later step.
  const bool may_be_called_off = job.is_periodic && settings_.mode != Mode::sync &&
                                 !history_.may_be_irreplaceable(job.manifest) &&
                                 !saves_.has_met_changed_weights();
  if (!may_be_called_off || !weights->can_be_checked_later())
    return weights->have_changed(ranks_.threads());
  if (weights->samples_have_changed()) return true;
  job.frozen = std::make_shared<const LeftOutWeights>(std::move(*weights));
  return false;
}

void StepSaver::continue_history_from_restore() {
  const auto& origin = state_.position().pending_origin;
  if (!origin) return;
  saves_.queue.wait_with_exports();
  ranks_.broadcast({"going on from a restore"}, [&] { history_.continue_from(*origin); });
  saves_.start_over();
  state_.history_continued();
}

bool StepSaver::has_unsaved_step() const {
  return state_.is(LiveWeights::trained) && !saves_.record.has_saved(state_.step());
}

bool StepSaver::save_and_wait_if_unsaved(Occasion occasion) {
  const auto step = state_.step();
  saves_.queue.wait();
  if (!has_unsaved_step()) return true;
  if (state_.is(Phase::accumulating)) {
    reporter_.warn(step, {},
                   "saving between two micro-batches: a resume goes on from there only if their "
                   "count and their gradients are saved");
  }
  save(step, {}, occasion);
  saves_.queue.wait();
  return saves_.record.has_saved(step);
}

Path StepSaver::export_weights(const ExportOptions& options) {
  auto manifest = describe_state(state_.step());
  saves_.queue.wait_with_exports();
  ranks_.on_all({"export_weights"}, [&] {
    state_.require_savable(manifest.step, items_);
    history_.require_no_loss();
  });
  history_.label(manifest);
  auto folder = export_live_weights(items_, std::move(manifest), options, settings_, environment_,
                                    ranks_, reporter_);
  saves_.uploads.request();
  return folder;
}

}  // namespace stepkeep
