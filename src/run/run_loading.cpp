#include "fail.hpp"
#include "run/run.hpp"
#include "run/warm_start.hpp"
#include "settings/validate.hpp"
#include "transfer/checkpoint_reader.hpp"
#include "transfer/parallel.hpp"

namespace stepkeep {

std::size_t Checkpointer::Run::threads() const { return thread_count(settings.threads); }

Retention Checkpointer::Run::ranking_rules(const Catalog& catalog) const {
  return settings.best_metric.empty() ? recorded_retention(catalog.history)
                                      : retention_of(settings);
}

Lookup Checkpointer::Run::find(const Catalog& catalog, const std::string& which) const {
  return look_up(environment.disk, settings.dir, catalog, which, ranking_rules(catalog));
}

Start Checkpointer::Run::resume() {
  auto& run = saver.folder();
  const auto keyword = lowercase(settings.resume);
  const bool nothing_to_resume =
      keyword == "never" || ((keyword == "auto" || keyword == "best") && run.catalog().is_empty());
  const bool initialise = run.catalog().is_empty() && !settings.init_from.empty();
  if (nothing_to_resume && !initialise) return start_afresh(run);
  const auto lookup = nothing_to_resume ? look_up_path(environment.disk, settings.init_from)
                                        : find(run.catalog(), settings.resume);
  return load(lookup, scope(), [&](const Origin& origin) {
    saver.follow(continue_from(run, environment.disk, origin, threads()));
  });
}

Start Checkpointer::Run::start_afresh(RunWriter& run) {
  if (schedule_.step() > 0 || schedule_.phase() != Schedule::Phase::between_updates) {
    fail(ErrorCode::invalid_use, "cannot start afresh: the live state has been trained already. ",
         "Build it again, with a new Checkpointer");
  }
  if (!run.catalog().is_empty() && settings.on_existing == OnExisting::refuse) {
    fail(ErrorCode::already_exists, settings.dir, " holds checkpoints, and resume=never. Use ",
         "resume=auto to go on from them, another dir, or on_existing=replace to overwrite them");
  }
  saver.follow(settings.on_existing == OnExisting::skip ? newest_lineage(run) : new_lineage(run));
  schedule_.start(0, 0, environment.now());
  unsettled_.reset();
  metrics_.clear();
  return {};
}

Start Checkpointer::Run::load(const Lookup& lookup, const Scope& wanted,
                              const std::function<void(const Origin&)>& before_touching) {
  items.require_valid(wanted);
  const Demands demands{.needs = items.needs(wanted),
                        .contract = {.pinned = contract, .items = items.contracts(wanted)},
                        .accept_changes = settings.accept_changes};
  auto [origin, saved] = choose(environment.disk, lookup, demands, threads(), reporter.inbox(),
                                interrupt.while_reading());
  const auto& entry = origin.entry;

  Load checked;
  std::vector<std::string> left_out;
  for (const auto& name : demands.needs.items) {
    const auto allowances = allowances_for({}, entry.manifest.items.at(name).trainable_only);
    if (settings.trainable_only) items.note_restored(name, saved.at(name));
    const auto report =
        checked.add(name, items.at(name), std::move(saved.at(name)), allowances, entry.path);
    for (const auto& tensor : report.unused) left_out.push_back(cat(name, '.', tensor));
  }
  for (const auto& [name, item] : entry.manifest.items) {
    if (!saved.contains(name)) left_out.push_back(name);
  }
  before_touching(origin);
  unsettled_.reset();
  apply(checked);
  half_restored_ = false;

  schedule_.start(entry.step(), entry.manifest.epoch, environment.now());
  metrics_.clear();
  progress = entry.manifest.progress;
  reporter.post({.kind = Event::Kind::restored,
                 .step = entry.step(),
                 .path = entry.path,
                 .message = left_out.empty() ? "" : cat("left out ", join(left_out))});
  return {.step = entry.step(),
          .epoch = entry.manifest.epoch,
          .path = entry.path,
          .progress = entry.manifest.progress,
          .metadata = entry.manifest.metadata};
}

/// If this throws, saving stays refused.
void Checkpointer::Run::apply(Load& checked) {
  const bool before = std::exchange(half_restored_, true);
  checked.apply(threads(), saver.buffer());
  half_restored_ = before;
}

void Checkpointer::Run::save_before_loading() {
  saver.wait();
  if (!training_ || half_restored_ || !has_unsaved_step()) return;
  if (!settings.save_final || schedule_.phase() == Schedule::Phase::updating) {
    reporter.post(
        {.kind = Event::Kind::skipped,
         .step = schedule_.step(),
         .message = cat("other weights are being loaded, and ",
                        settings.save_final ? "an update is half done" : "save_final=false")});
    return;
  }
  try {
    if (!secure_step(Occasion::before_loading)) saver.throw_unresolved();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unhealthy) throw;  // NaN is a reason to load, not to wait.
  }
}

Start Checkpointer::Run::restore(const std::string& which, const RestoreOptions& options) {
  save_before_loading();
  const auto lookup = find(read_catalog(environment.disk, settings.dir), which);
  std::optional<Origin> loaded;
  auto start = load(lookup, scope(options.skip, options.trainable_only),
                    [&](const Origin& origin) { loaded = origin; });
  unsettled_ = std::move(loaded);
  if (!training_) chosen_start_ = start;
  return start;
}

void Checkpointer::Run::settle_origin() {
  if (!unsettled_) return;
  saver.follow(continue_from(saver.folder(), environment.disk, *unsettled_, threads()));
  unsettled_.reset();
}

Start Checkpointer::Run::rollback(const std::string& which) {
  auto& run = saver.folder();
  auto start = load(find(run.catalog(), which), scope(), [&](const Origin& origin) {
    saver.follow(roll_back(run, origin.entry, origin.passed_over));
    run.update_pointer(settings.pointer);
  });
  if (!training_) chosen_start_ = start;
  return start;
}

LoadReport Checkpointer::Run::load_weights(const std::string& source, const LoadOptions& options) {
  auto& item = items.at(options.item);
  save_before_loading();
  const auto disk = environment.disk;
  const auto& from_item = options.from_item.empty() ? options.item : options.from_item;
  auto weights = read_weight_files(disk, source, from_item, threads());
  if (!weights) {
    const auto entry = without_fallback(find(read_catalog(disk, settings.dir), source));
    weights = read_weights(disk, entry, from_item, threads());
  }
  Load checked;
  auto report = checked.add(options.item, item,
                            {.tensors = adapt(std::move(weights->tensors), item, options)},
                            allowances_for(options, weights->trainable_only), weights->source);
  if (schedule_.step() > 0) schedule_.disown_step();
  apply(checked);
  return report;
}

std::vector<CheckpointInfo> Checkpointer::Run::list() const {
  const auto catalog = read_catalog(environment.disk, settings.dir);
  return describe(catalog, ranking_rules(catalog));
}

void Checkpointer::Run::verify(const std::string& which) const {
  const auto entry = without_fallback(find(read_catalog(environment.disk, settings.dir), which));
  if (!contract.is_null()) require_contract(entry, {.pinned = contract}, settings.accept_changes);
  CheckpointReader(environment.disk, entry).verify(threads(), interrupt.while_reading());
}

}  // namespace stepkeep
