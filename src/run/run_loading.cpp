#include "fail.hpp"
#include "format/keywords.hpp"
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

Lookup Checkpointer::Run::find_anywhere(const Catalog& local, const std::string& which) {
  const auto remote = saver.keeper().seen_in_mirror();
  auto lookup = find(overall(local, remote), which);
  if (lookup.means_latest) add_spare_copies(lookup.candidates, remote);
  return lookup;
}

boost::json::object Checkpointer::Run::terms(const Scope& wanted) const {
  if (team.is_alone()) return {};
  boost::json::object item_terms;
  const auto contracts = items.contracts(wanted);
  for (const auto& [name, sharing] : items.sharing(wanted)) {
    item_terms[name] = {{"sharing", to_string(sharing)}, {"contract", contracts.at(name)}};
  }
  return {{"settings", shared_settings(settings)}, {"contract", contract}, {"items", item_terms}};
}

std::optional<Lookup> Checkpointer::Run::look_for_a_start() {
  auto& keeper = saver.keeper();
  const auto& run = keeper.whole_run();
  const auto keyword = keyword_of(settings.resume);
  const bool is_empty = run.overall().is_empty();
  const bool may_be_fresh = keyword == Keyword::automatic || keyword == Keyword::best;
  if (keyword != Keyword::never && !(may_be_fresh && is_empty))
    return find_anywhere(run.catalog(), settings.resume);
  if (is_empty && !settings.init_from.empty())
    return look_up_path(environment.disk, settings.init_from);

  if (schedule_.step() > 0 || schedule_.phase() != Schedule::Phase::between_updates) {
    fail(ErrorCode::invalid_use, "cannot start afresh: the live state has been trained already. ",
         "Build it again, with a new Checkpointer");
  }
  if (!is_empty && settings.on_existing == OnExisting::refuse) {
    fail(ErrorCode::already_exists, settings.dir, " holds checkpoints, and resume=never. Use ",
         "resume=auto to go on from them, another dir, or on_existing=replace to overwrite them");
  }
  keeper.follow(settings.on_existing == OnExisting::skip ? newest_lineage(run) : new_lineage(run));
  return std::nullopt;
}

Start Checkpointer::Run::resume() {
  std::optional<Lookup> lookup;
  const auto look = [&] { return (lookup = look_for_a_start()).has_value(); };
  if (team.lead("on_train_begin", {}, look).as_bool()) {
    return load(lookup.value_or(Lookup{}), scope(), [&](RunWriter& run, const Origin& origin) {
      return continue_from(run, environment.disk, origin, threads());
    });
  }
  saver.start_over();
  schedule_.start(0, 0, environment.now());
  unsettled_.reset();
  untracked_.clear();
  metrics_.clear();
  return {};
}

Start Checkpointer::Run::load(const Lookup& lookup, const Scope& wanted,
                              const BeforeTouching& before_touching) {
  items.require_valid(wanted);
  const Demands demands{.needs = items.needs(wanted),
                        .contract = {.pinned = contract, .items = items.contracts(wanted)},
                        .sharing = items.sharing(wanted)};
  const auto reading = interrupt.while_reading();
  const auto fetch = [&](const Entry& remote) { return saver.keeper().fetch(remote, reading); };
  auto choice =
      choose(lookup, demands, {settings, environment.disk, team, reporter.inbox(), reading, fetch});
  const auto& entry = choice.origin.entry;
  const auto& manifest = entry.manifest;
  Start start{.step = manifest.step,
              .epoch = manifest.epoch,
              .path = entry.path,
              .progress = manifest.progress,
              .metadata = manifest.metadata,
              .metrics = manifest.metrics};

  Load checked;
  std::vector<std::string> left_out;
  std::vector<std::string> absent;
  const auto check = [&] {
    for (const auto& name : items.names(wanted)) {
      const auto saved = choice.saved.find(name);
      if (saved == choice.saved.end()) {
        (manifest.items.contains(name) ? start.left_behind : absent).push_back(name);
        continue;
      }
      const auto allowances = allowances_for({}, manifest.items.at(name).trainable_only);
      const auto report =
          checked.add(name, items.at(name), std::move(saved->second), allowances, entry.path);
      require_same_frozen_weights(entry, name, report.missing);
      for (const auto& tensor : report.unused) left_out.push_back(cat(name, '.', tensor));
    }
    return Team::Report{};
  };
  team.meet("the check of a checkpoint", check, [&](const auto&) {
    if (before_touching)
      saver.keeper().follow(before_touching(saver.keeper().whole_run(), choice.origin));
    return Team::to_all();
  });
  if (before_touching) saver.start_over();
  unsettled_.reset();
  has_begun_ = true;
  apply(checked);
  half_restored_ = false;
  if (!before_touching) unsettled_ = choice.origin;

  schedule_.start(manifest.step, manifest.epoch, environment.now());
  metrics_.clear();
  progress = manifest.progress;
  untracked_.clear();
  for (const auto& [name, item] : manifest.items) {
    if (demands.sharing.contains(name)) continue;
    left_out.push_back(name);
    if (!items.contains(name)) untracked_.push_back(name);
  }
  last_restore = start;
  if (!absent.empty()) {
    reporter.post({Event::Kind::warning, start.step, start.path,
                   cat("it was saved without ", stepkeep::join(absent),
                       ", so this run may differ from an unbroken one")});
  }
  reporter.post({Event::Kind::restored, start.step, start.path,
                 left_out.empty() ? "" : cat("left out ", stepkeep::join(left_out))});
  if (!start.left_behind.empty()) {
    reporter.post({Event::Kind::warning, start.step, start.path,
                   cat("it was saved by ", count_of(manifest.world_size, "rank"),
                       ", so these items of each rank's own start afresh: ",
                       stepkeep::join(start.left_behind))});
  }
  return start;
}

void Checkpointer::Run::require_same_frozen_weights(const Entry& entry, const std::string& item,
                                                    const std::vector<std::string>& left_out) {
  const auto& recorded = entry.manifest.items.at(item).frozen_weights;
  if (recorded.empty()) return;
  const auto warn = [&](const std::string& message) {
    reporter.post({.step = entry.step(), .path = entry.path, .message = message});
  };
  const auto [layout, digest] =
      items.fingerprint(item, left_out, team.seat(), has_begun_, threads());
  if (!recorded.contains(layout)) {
    if (digest.empty()) return;
    warn(cat("the frozen weights of ", quote(item), " cannot be checked, as they were divided ",
             "differently among the ranks"));
    return;
  }
  const auto accepted = require_accepted(
      entry, differences(Json(recorded.at(layout)), Json(digest), item + ".frozen_weights"),
      settings.accept_changes);
  if (!accepted.empty()) warn(describe_accepted(accepted));
}

/// If this throws, on any rank, saving stays refused.
void Checkpointer::Run::apply(Load& checked) {
  const bool before = std::exchange(half_restored_, true);
  team.all("a restore", [&] { checked.apply(threads(), saver.buffer()); });
  half_restored_ = before;
}

void Checkpointer::Run::require_all_restored() const {
  for (const auto& name : untracked_) {
    if (!items.contains(name)) continue;
    fail(ErrorCode::invalid_use, item_label(name), " was tracked after the checkpoint that holds ",
         "it was loaded, and so has not been restored. Track it before on_train_begin or restore");
  }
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
  const auto wanted = scope(options.skip, options.trainable_only);
  note_starting_weights(wanted);
  Lookup lookup;
  team.on_main(cat("restore ", quote(which)), terms(wanted), [&] {
    lookup = find_anywhere(read_catalog(environment.disk, settings.dir), which);
  });
  auto start = load(lookup, wanted, {});
  if (!training_) chosen_start_ = start;
  return start;
}

void Checkpointer::Run::settle_origin() {
  if (!unsettled_) return;
  team.on_main("going on from a restore", {}, [&] {
    auto& keeper = saver.keeper();
    keeper.follow(continue_from(keeper.whole_run(), environment.disk, *unsettled_, threads()));
  });
  saver.start_over();
  unsettled_.reset();
}

Start Checkpointer::Run::rollback(const std::string& which) {
  saver.wait();
  note_starting_weights(scope());
  Lookup lookup;
  team.on_main(cat("rollback ", quote(which)), terms(scope()),
               [&] { lookup = find_anywhere(saver.keeper().whole_run().catalog(), which); });
  auto start = load(lookup, scope(), [&](RunWriter& run, const Origin& origin) {
    auto lineage = roll_back(run, origin.entry, origin.passed_over);
    run.update_pointer(settings.pointer);
    return lineage;
  });
  saver.update_mirror();
  if (!training_) chosen_start_ = start;
  return start;
}

LoadReport Checkpointer::Run::load_weights(const std::string& source, const LoadOptions& options) {
  auto& item = items.at(options.item);
  save_before_loading();
  // After this, the main rank has also pruned, and recorded every metric.
  team.on_main("load_weights", {}, [&] {
    if (settings.mirror.empty() || means_a_path(environment.disk, settings.dir, source)) return;
    const auto found =
        find_anywhere(read_catalog(environment.disk, settings.dir), source).candidates;
    const auto* healthy = newest_healthy(found);
    const auto& entry = healthy != nullptr ? *healthy : found.back();
    if (is_remote(entry) && !entry.problem) saver.keeper().fetch(entry, interrupt.while_reading());
  });
  Load checked;
  LoadReport report;
  team.all("load_weights", [&] {
    const auto disk = environment.disk;
    const auto& from_item = options.from_item.empty() ? options.item : options.from_item;
    auto weights = means_a_path(disk, settings.dir, source)
                       ? read_weight_files(disk, source, from_item, threads())
                       : std::nullopt;
    if (!weights) {
      const auto entry = without_fallback(find(read_catalog(disk, settings.dir), source));
      weights = read_weights(disk, entry, from_item, threads(), team.seat());
    }
    const auto warn = [&](std::string message) {
      reporter.post({.path = weights->source, .message = std::move(message)});
    };
    report = checked.add(options.item, item,
                         {.tensors = adapt(std::move(weights->tensors), item, options, warn)},
                         allowances_for(options, weights->trainable_only), weights->source);
  });
  if (schedule_.step() > 0) schedule_.disown_step();
  apply(checked);
  note_starting_weights(scope());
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
