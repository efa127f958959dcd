#include "store/history_writer.hpp"

#include <algorithm>
#include <ranges>

#include "base/parallel.hpp"
#include "format/names.hpp"
#include "policy/contract.hpp"
#include "policy/retention.hpp"
#include "settings/validate.hpp"
#include "store/checkpoint/checkpoint_reader.hpp"
#include "store/merge.hpp"
#include "store/undo.hpp"

namespace stepkeep {
namespace {

/// Why going on from `origin` sets `entry` aside, or an empty string.
std::string reason_to_set_aside(const Entry& entry, const Origin& origin,
                                const std::string& if_ahead) {
  if (entry.problem) return entry.problem->what();
  const bool is_newer = is_ahead(entry, origin.entry);
  const auto reason = origin.passed_over.find(entry.path);
  // Of the origin's own step, a partial save may stay.
  if (reason != origin.passed_over.end() && (is_newer || !entry.manifest.partial))
    return reason->second;
  return is_newer ? if_ahead : "";
}

/// The run's totals, with the count and the bytes of one more save.
SavingCost cost_with(const Manifest& save, const SliceIndexes& indexes, const Catalog& run) {
  auto cost = cost_of(run, save.run_id);
  ++cost.saves;
  cost.bytes += save.bytes();
  for (const auto& [item, index] : indexes) cost.bytes += index.size();
  return cost;
}

}  // namespace

HistoryWriter::Lineage HistoryWriter::newest_lineage(const Catalog& run) {
  const auto* last = newest(run.history);
  return {last != nullptr ? last->manifest.run_id : names::random_id(), generation_of(run)};
}

/// A new lineage is newer than everything in the run, and shares no ranking with it.
HistoryWriter::Lineage HistoryWriter::new_lineage(const Catalog& run) {
  return {names::random_id(), generation_of(run) + (run.history.empty() ? 0 : 1)};
}

void HistoryWriter::follow(Lineage lineage) {
  end_local_series();
  lineage_ = std::move(lineage);
  to_beat_.set({});
}

void HistoryWriter::set_local_series(const std::optional<LocalSeries>& series) {
  auto& home = repository_.home();
  auto journal = home.contents().journal;
  if (std::exchange(journal.local, series) != series) home.write_journal(std::move(journal));
}

std::optional<LocalSeries> HistoryWriter::local_series() {
  const auto run = repository_.lock_and_view().catalog();
  const auto& series = run.journal.local;
  if (!series || series->generation < generation_of(run)) return std::nullopt;
  if (!series->after.empty() && find_named(run.history, series->after) == nullptr)
    return std::nullopt;
  const auto* last = newest(run.history);
  const bool is_other_run = last != nullptr && last->manifest.generation == series->generation &&
                            last->manifest.run_id != series->run_id;
  return is_other_run ? std::nullopt : series;
}

LocalSeries HistoryWriter::begin_local_series() {
  const auto& run = repository_.lock().contents();
  if (run.journal.local) return *run.journal.local;
  const auto lineage = lineage_ ? *lineage_ : lineage_.emplace(newest_lineage(run));
  const auto* last = newest(run.history);
  const LocalSeries series{names::random_id(), lineage.run_id, lineage.generation,
                           last != nullptr ? last->name : ""};
  set_local_series(series);
  return series;
}

void HistoryWriter::require_free_names() {
  const names::Pattern pattern(settings_.name);
  for (const auto& name : repository_.home().contents().others) {
    if (!pattern.matches(name) || !repository_.disk().is_occupied(settings_.dir / name)) continue;
    fail(ErrorCode::already_exists, settings_.dir / name, " has a checkpoint's name, but is no ",
         "stepkeep checkpoint. Move it away, or change the setting dir or name");
  }
}

void HistoryWriter::start_afresh() {
  const auto run = repository_.lock_and_view().catalog();
  if (!run.is_empty() && settings_.on_existing == OnExisting::refuse) {
    fail(ErrorCode::already_exists, settings_.dir, " holds checkpoints, and resume=never. Use ",
         "resume=auto to go on from them, another dir, or on_existing=replace to overwrite them");
  }
  follow(settings_.on_existing == OnExisting::skip ? newest_lineage(run) : new_lineage(run));
}

/// A resume leaves the journal alone: only a rollback may abandon what another host has trained
/// meanwhile.
void HistoryWriter::continue_from(Origin origin) {
  const auto run = repository_.lock_and_view();
  auto& home = repository_.home();
  const bool is_local = origin.entry.tier == Entry::local_tier;
  if (!is_local && !contains(home.history(), origin.entry)) {
    continue_from_elsewhere(origin.entry, run.catalog());
    return;
  }
  const auto all = run.catalog().history.empty() ? History() : run.find("latest").candidates;
  for (const auto& entry : std::views::reverse(all)) {
    if (!is_ahead(entry, origin.entry)) break;
    auto& reason = origin.passed_over[entry.path];
    if (reason.empty()) reason = why_unusable(repository_.disk(), entry, origin.needs, settings_);
    if (!reason.empty()) continue;
    fail(ErrorCode::behind, "going on from step ", origin.entry.step(), " would abandon ",
         entry.path,
         ", which is newer and good. To do that, call rollback once or run `stepkeep rollback ",
         settings_.dir, " --to ", origin.entry.name, "`, and then use resume=auto");
  }
  repository_.set_aside([&](const Entry& entry) {
    return reason_to_set_aside(entry, origin, "a resume has passed over it");
  });
  if (!is_local) {
    follow({origin.entry.manifest.run_id, generation_of(home.contents())});
    return;
  }
  lineage_ = {origin.entry.manifest.run_id, origin.entry.manifest.generation};
  note_newest_in_local_series();
}

void HistoryWriter::note_newest_in_local_series() {
  const auto& run = repository_.home().contents();
  auto series = run.journal.local;
  if (!series) return;
  const auto* last = newest_healthy(run.history);
  series->after = last != nullptr ? last->name : "";
  set_local_series(series);
}

void HistoryWriter::continue_from_elsewhere(const Entry& origin, const Catalog& run) {
  const auto* last = newest(run.history);
  if (last != nullptr && last->step() >= origin.step()) {
    fail(ErrorCode::behind, "cannot go on from ", origin.path, " at step ", origin.step(), ", as ",
         last->path, " is not behind it. Use resume=auto with init_from, `stepkeep rollback`, ",
         "or another dir");
  }
  repository_.set_aside(
      [](const Entry& entry) { return entry.problem ? entry.problem->what() : ""; });
  const auto rest = repository_.view().catalog();
  const auto lineage = newest_lineage(rest);
  follow(lineage.run_id == origin.manifest.run_id ? lineage : new_lineage(rest));
}

History plan_rollback(const History& history, const Entry& target) {
  if (!contains(history, target)) {
    fail(ErrorCode::invalid_use, "cannot roll back to ", target.path,
         ": it is not one of this run's live checkpoints, but set aside or from another run. ",
         "If a rollback set it aside, run `stepkeep rollback DIR --undo` first. Otherwise give it "
         "as init_from to a new dir");
  }
  if (!target.is_healthy()) {
    fail(ErrorCode::unhealthy, "cannot roll back to ", target.path, ": there is ",
         target.manifest.unhealthy, ". Choose an earlier checkpoint");
  }
  History leaving;
  const Origin origin{.entry = target};
  for (const auto& entry : std::views::reverse(history)) {
    if (!reason_to_set_aside(entry, origin, "it is ahead").empty()) leaving.push_back(entry);
  }
  return leaving;
}

void HistoryWriter::roll_back(const Origin& origin) {
  const auto& target = origin.entry;
  const auto rollback = undoable_rollback_to(repository_.lock_and_view().catalog(), target);
  auto& home = repository_.home();
  std::ignore = plan_rollback(home.history(), target);
  // Also if nothing here is ahead: the mirror may hold more than this process knows of.
  auto journal = home.contents().journal;
  journal.rollbacks.push_back(rollback);
  home.write_journal(std::move(journal));
  repository_.set_aside([&](const Entry& entry) {
    return reason_to_set_aside(entry, origin, cat("rolled back to step ", target.step()));
  });
  follow({target.manifest.run_id, rollback.generation});
}

void HistoryWriter::undo_rollback() {
  auto& home = repository_.lock(HomeTier::Purpose::tidy);
  const auto undo = plan_undo(home.contents(), settings_.dir);
  home.restore_set_aside(undo.rollback);
  follow({undo.restored.back().manifest.run_id, undo.rollback.generation});
}

void HistoryWriter::label(Manifest& manifest) const {
  if (!lineage_) return;
  manifest.run_id = lineage_->run_id;
  manifest.generation = lineage_->generation;
}

HistoryWriter::StagedSave HistoryWriter::stage(Manifest manifest) {
  auto& home = repository_.lock();
  const auto& run = home.contents();
  if (!lineage_ || lineage_->generation < generation_of(run)) lineage_ = newest_lineage(run);
  label(manifest);
  if (settings_.on_existing == OnExisting::replace && goes_behind(run.history, manifest)) {
    lineage_ = new_lineage(run);
    label(manifest);
  }
  manifest.id = names::random_id();
  manifest.created_at = timestamp_now();
  manifest.retention = retention_of(settings_);
  manifest.pointer = settings_.pointer;
  manifest.mirror = mirror_digest(settings_.mirror);

  // Not inside the braces: if it threw there, GCC 14 would destroy the nested entry twice.
  const auto mode =
      decide_publish_mode(run.history, manifest, settings_.on_existing, uncommitted_id_);
  StagedSave save{{.path = settings_.dir / manifest.folder, .name = manifest.folder}, mode};
  if (save.mode == PublishMode::skip) {
    // A checkpoint stands in for a save only if it is whole and of the same run.
    save.entry = *find_named(run.history, manifest.folder);
    CheckpointReader reader(repository_.disk(), save.entry, settings_.verify);
    require_contract(save.entry, {.pinned = manifest.contract}, settings_.accept_changes);
    reader.verify(thread_count(settings_.threads));
    return save;
  }
  save.entry.manifest = std::move(manifest);
  const auto staged = home.stage(save.entry, save.mode);
  save.folder = staged.folder;
  save.entry.path = staged.destination;
  return save;
}

Manifest HistoryWriter::publish(const StagedSave& save, std::vector<Contribution> contributions,
                                SliceIndexes& indexes, double waited_seconds) {
  auto& home = repository_.home();
  auto entry = save.entry;
  add_contributions(entry, std::move(contributions), indexes);
  if (repository_.disk().is_open_to_writers(save.folder))
    adopt_files(repository_.disk(), save.folder, entry, thread_count(settings_.threads));
  entry.manifest.cost = cost_with(entry.manifest, indexes, home.contents());
  entry.manifest.cost.waited_seconds += waited_seconds;
  entry.manifest.cost.durable_seconds += steady_seconds() - save.began;
  entry =
      complete_checkpoint(repository_.disk(), save.folder, std::move(entry), indexes, settings_);
  auto manifest = entry.manifest;
  if (save.mode == PublishMode::replace) require_no_worse(home.history(), manifest);
  uncommitted_id_ = manifest.id;
  home.publish(save.folder, std::move(entry), save.mode);
  uncommitted_id_.clear();
  return manifest;
}

void HistoryWriter::clean_up_after(const StagedSave& save) {
  repository_.home().clean_up_after(save.entry.name, save.mode);
  note_newest_in_local_series();
  prune(save.entry.manifest.id);
}

void HistoryWriter::prune(const std::string& spared_id) {
  repository_.prune_home(spared_id);
  to_beat_.set(value_to_beat(repository_.home().history(), retention_of(settings_)));
}

void HistoryWriter::add_metrics(Step step, const Metrics& metrics) {
  auto& home = repository_.lock(HomeTier::Purpose::tidy);
  const auto rules = retention_of(settings_);
  if (home.add_metrics(lineage_.value_or(newest_lineage(home.contents())).run_id, step, metrics)) {
    if (rules.keep_best) prune();
  } else if (earns_a_place(metrics, value_to_beat(home.history(), rules), rules)) {
    report_({.kind = Event::Kind::skipped,
             .step = step,
             .message = "its metric is among the best, but the step has no checkpoint "
                        "and its state is gone or in mid-update. Report a step's metrics "
                        "before the next update begins"});
  }
}

bool HistoryWriter::has_step(Step step) {
  return lineage_ && std::ranges::any_of(repository_.lock().history(), [&](const Entry& entry) {
           return entry.step() == step && entry.manifest.run_id == lineage_->run_id;
         });
}

bool HistoryWriter::would_rank(const Metrics& metrics) {
  const auto& history = repository_.lock().history();
  const bool is_same_run =
      lineage_ && !history.empty() && history.back().manifest.run_id == lineage_->run_id;
  to_beat_.set(is_same_run ? value_to_beat(history, retention_of(settings_)) : std::nullopt);
  return may_rank(metrics);
}

bool HistoryWriter::may_rank(const Metrics& metrics) {
  return earns_a_place(metrics, to_beat_.get(), retention_of(settings_));
}

}  // namespace stepkeep
