#include "store/history_writer.hpp"

#include <algorithm>
#include <ranges>

#include "format/names.hpp"
#include "io/host_limits.hpp"
#include "policy/contract.hpp"
#include "policy/lineage.hpp"
#include "policy/retention.hpp"
#include "policy/shedding.hpp"
#include "settings/validate.hpp"
#include "store/checkpoint/checkpoint_reader.hpp"
#include "store/merge.hpp"
#include "store/rollbacks.hpp"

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

bool is_of_run(const Entry& entry, const Catalog& run) {
  return entry.tier == Entry::local_tier || contains(run.history, entry);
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

HistoryWriter::Head HistoryWriter::head_in(const Catalog& run, const std::string& run_id) const {
  const auto job = repository_.job();
  auto lineage =
      lineage_after(run.history, run_id, run.journal.rollbacks, {job, names::random_id()});
  lineage.is_offline = settings_.mirror.empty() && !names::is_address(settings_.dir);
  for (const auto* group : {&run.history, &run.abandoned, &run.set_aside}) {
    for (const auto& entry : *group) {
      const auto& earlier = entry.manifest.lineage;
      if (earlier.branch.job == job) lineage.turn = std::max(lineage.turn, earlier.turn + 1);
    }
  }
  return {run_id, generation_of(run), std::move(lineage)};
}

HistoryWriter::Head HistoryWriter::newest_head(const Catalog& run) const {
  const auto* last = newest(run.history);
  return head_in(run, last != nullptr ? last->manifest.run_id : names::random_id());
}

/// A new run is newer than everything in the folder, and shares no ranking with it.
HistoryWriter::Head HistoryWriter::head_of_new_run(const Catalog& run) const {
  auto head = head_in(run, names::random_id());
  if (!run.history.empty()) ++head.generation;
  return head;
}

void HistoryWriter::go_to(Head head) {
  head_.set(std::move(head));
  to_beat_.set({});
}

std::string HistoryWriter::run_id() const {
  const auto head = head_.get();
  return head ? head->run_id : "";
}

void HistoryWriter::set_local_saves(const std::optional<LocalSaves>& local) {
  auto& home = repository_.home();
  auto journal = home.contents().journal;
  if (std::exchange(journal.local, local) != local) home.write_journal(std::move(journal));
}

LocalSaves HistoryWriter::local_saves_now(std::string resumed) const {
  const auto* last = newest_healthy(repository_.home().history());
  return {.run_id = run_id(),
          .job = repository_.job(),
          .resumed = std::move(resumed),
          .after = last != nullptr ? last->name : ""};
}

LocalSaves HistoryWriter::begin_local_saves(std::string resumed) {
  const auto& before = repository_.lock().contents().journal.local;
  auto local = local_saves_now(std::move(resumed));
  if (before && !local.resumed.empty()) local.awaited = before->awaited;
  set_local_saves(local);
  return local;
}

void HistoryWriter::require_free_names() {
  const names::Pattern pattern(settings_.name);
  const auto disk = repository_.disk();
  for (const auto& name : repository_.home().contents().others) {
    const auto path = settings_.dir / name;
    if (!pattern.matches(name) || !disk.is_occupied(path) || disk.exists(path / names::unfinished))
      continue;
    fail(ErrorCode::already_exists, path, " has a checkpoint's name, but is no ",
         "stepkeep checkpoint. Move it away, or change the setting dir or name");
  }
}

void HistoryWriter::require_fresh_start_allowed(const Catalog& run) const {
  if (run.is_empty() || settings_.on_existing != OnExisting::refuse) return;
  fail(ErrorCode::already_exists, settings_.dir, settings_.mirror.empty() ? "" : " or its mirror",
       " holds checkpoints, and resume=never. Use ",
       "resume=auto to go on from them, another place, or on_existing=replace to overwrite them");
}

void HistoryWriter::start_afresh() {
  const auto run = repository_.view().catalog();
  go_to(settings_.on_existing == OnExisting::skip ? newest_head(run) : head_of_new_run(run));
}

Origin HistoryWriter::require_nothing_ahead(Origin origin, const RunView& run) const {
  const auto& start = origin.entry;
  const auto* last = newest(run.catalog().history);
  if (last == nullptr) return origin;
  if (!is_of_run(start, run.catalog())) {
    if (last->step() < start.step()) return origin;
    fail(ErrorCode::behind, "cannot go on from ", start.path, " at step ", start.step(), ", as ",
         last->path, " is not behind it. Use resume=auto with init_from, `stepkeep rollback`, ",
         "or another dir");
  }
  const auto all = run.find("latest").candidates;
  for (const auto& entry : std::views::reverse(all)) {
    if (!is_ahead(entry, start)) break;
    auto& reason = origin.passed_over[entry.path];
    if (reason.empty()) reason = why_unusable(repository_.disk(), entry, origin.needs, settings_);
    if (!reason.empty()) continue;
    fail(ErrorCode::behind, "going on from step ", start.step(), " would abandon ", entry.path,
         ", which is newer and good. To do that, call rollback once or run `stepkeep rollback ",
         settings_.dir, " --to ", start.name, "`, and then use resume=auto");
  }
  return origin;
}

/// A resume leaves the rollbacks alone: only those abandon what another host has trained meanwhile.
void HistoryWriter::continue_from(Origin origin) {
  if (repository_.job() == 0) origin = require_nothing_ahead(origin, repository_.lock_and_view());
  repository_.take_run();
  const auto before = repository_.lock_and_view();
  origin = require_nothing_ahead(std::move(origin), before);
  const auto& start = origin.entry.manifest;
  const bool is_own = is_of_run(origin.entry, before.catalog());
  repository_.set_aside([&](const Entry& entry) {
    if (!is_own && !entry.problem) return std::string();
    return reason_to_set_aside(entry, origin, "a resume has passed over it");
  });

  repository_.separate_newest();

  const auto run = repository_.view().catalog();
  auto head = is_own ? head_in(run, start.run_id) : newest_head(run);
  if (head.run_id != start.run_id) head = head_of_new_run(run);
  if (is_own) head.generation = std::max(head.generation, start.generation);
  if (!is_own) head.lineage.parent = start.id;
  go_to(std::move(head));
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
  require_training_state(target, "roll back to");
  History leaving;
  const Origin origin{.entry = target};
  for (const auto& entry : std::views::reverse(history)) {
    if (!reason_to_set_aside(entry, origin, "it is ahead").empty()) leaving.push_back(entry);
  }
  return leaving;
}

void HistoryWriter::roll_back(const Origin& origin) {
  const auto& target = origin.entry;
  std::ignore = plan_rollback(repository_.lock_and_view().catalog().history, target);
  repository_.take_run();
  const auto run = repository_.lock_and_view().catalog();
  std::ignore = plan_rollback(run.history, target);  // A live job may have pruned it just now.
  // Also if nothing here is ahead: the mirror may hold more than this process knows of.
  auto& home = repository_.home();
  home.write_journal(journal_with(home.contents(), rollbacks_with_one_to(run, target)));
  repository_.set_aside([&](const Entry& entry) {
    return reason_to_set_aside(entry, origin, cat("rolled back to step ", target.step()));
  });
  repository_.separate_newest();
  go_to(head_in(repository_.view().catalog(), target.manifest.run_id));
}

void HistoryWriter::undo_rollback() {
  auto& home = repository_.lock(HomeTier::Purpose::tidy);
  std::ignore = plan_undo(home.contents(), settings_.dir);
  repository_.take_run(HomeTier::Purpose::tidy);
  auto undo = plan_undo(home.contents(), settings_.dir);
  home.restore_set_aside(journal_with(home.contents(), std::move(undo.rollbacks)));
  repository_.separate_newest();
  go_to(newest_head(home.contents()));
}

void HistoryWriter::label(Manifest& manifest) const {
  const auto head = head_.get();
  if (!head) return;
  manifest.run_id = head->run_id;
  manifest.generation = head->generation;
  manifest.lineage = head->lineage;
}

PublishMode HistoryWriter::place(Manifest& manifest) {
  const auto& run = repository_.home().contents();
  const auto head = head_.get();
  if (!head || head->lineage.branch.job != repository_.job() ||
      head->generation < generation_of(run))
    head_.set(newest_head(run));
  label(manifest);
  if (settings_.on_existing == OnExisting::replace && goes_behind(run.history, manifest)) {
    head_.set(head_of_new_run(run));
    label(manifest);
  }
  const auto mode =
      decide_publish_mode(run.history, manifest, settings_.on_existing, uncommitted_id_);
  return mode == PublishMode::replace && !repository_.home().can_replace() ? PublishMode::supersede
                                                                           : mode;
}

HistoryWriter::StagedSave HistoryWriter::stage(Manifest manifest) {
  auto& home = repository_.lock();
  const auto& run = home.contents();
  auto mode = place(manifest);
  if (repository_.job() == 0 && mode != PublishMode::skip) {
    repository_.take_home();
    mode = place(manifest);
  }
  manifest.id = names::random_id();
  manifest.created_at = repository_.timestamp();
  manifest.retention = retention_of(settings_);
  manifest.pointer = settings_.pointer;
  manifest.mirror = mirror_digest(settings_.mirror);

  StagedSave save{{.path = settings_.dir / manifest.folder, .name = manifest.folder}, mode};
  if (save.mode == PublishMode::skip) {
    // A checkpoint stands in for a save only if it is whole and of the same run.
    save.entry = *find_named(run.history, manifest.folder);
    CheckpointReader reader(repository_.disk(), save.entry, settings_.verify);
    require_contract(save.entry, {.pinned = manifest.contract}, settings_.accept_changes);
    reader.verify(thread_count(settings_.threads));
    return save;
  }
  if (auto local = run.journal.local; local && may_rank(manifest.metrics)) {
    local->awaited = {{manifest.step, manifest.metrics}};
    set_local_saves(local);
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
  warn_of_damaged_originals(contributions);
  Draft draft(repository_.disk(), save.folder, save.entry, settings_);
  draft.add(std::move(contributions), indexes);
  if (repository_.disk().is_open_to_writers(save.folder))
    draft.adopt_files(thread_count(settings_.threads));
  auto& cost = draft.entry.manifest.cost =
      cost_with(draft.entry.manifest, indexes, home.contents());
  cost.waited_seconds += waited_seconds;
  cost.durable_seconds += steady_seconds() - save.began;
  auto entry = std::move(draft).complete(indexes);
  auto manifest = entry.manifest;
  if (save.mode == PublishMode::replace) require_no_worse(home.history(), manifest);
  uncommitted_id_ = manifest.id;
  home.publish(save.folder, std::move(entry), save.mode);
  uncommitted_id_.clear();
  if (const auto head = head_.lock(); *head) {
    (*head)->lineage.parent = manifest.id;
    ++(*head)->lineage.sequence;
  }
  return manifest;
}

/// A file that has the digest of its original, and yet other bytes, shows that one to be damaged.
void HistoryWriter::warn_of_damaged_originals(const std::vector<Contribution>& contributions) {
  for (const auto& written : contributions) {
    for (const auto& [file, folder] : written.unshared) {
      for (const auto& entry : repository_.home().history()) {
        const auto recorded = entry.checksums.find(file);
        if (entry.path.filename() != folder || recorded == entry.checksums.end() ||
            recorded->second != written.files.at(file).xxh128)
          continue;
        report_({Event::Kind::warning, entry.step(), entry.path,
                 cat(file, " is damaged, also in any checkpoint that shares it. The new save has ",
                     "a good copy. Run `stepkeep verify` on the run")});
      }
    }
  }
}

void HistoryWriter::clean_up_after(const StagedSave& save) {
  repository_.home().clean_up_after(save.entry.name, save.mode);
  if (save.mode == PublishMode::supersede) remove_first_save_of(save.entry.name);
  // The local saves of an earlier job are off the line from now on.
  const auto& local = repository_.home().contents().journal.local;
  const bool are_own = local && local->job == repository_.job();
  set_local_saves(are_own ? std::optional(local_saves_now(local->resumed)) : std::nullopt);
  prune(save.entry.manifest.id);
}

void HistoryWriter::remove_first_save_of(const std::string& name) {
  auto& home = repository_.home();
  const auto* second = find_named(home.history(), name);
  if (second == nullptr || !second->is_healthy()) return;
  History first;
  std::ranges::copy_if(
      home.contents().set_aside, std::back_inserter(first),
      [&](const Entry& each) { return is_saved_again(each.manifest, second->manifest); });
  home.remove(first);
}

void HistoryWriter::prune(const std::string& spared_id) {
  repository_.prune_home(spared_id);
  to_beat_.set(value_to_beat(repository_.home().history(), retention_of(settings_)));
}

void HistoryWriter::add_metrics(Step step, const Metrics& metrics) {
  auto& home = repository_.lock(HomeTier::Purpose::tidy);
  const auto rules = retention_of(settings_);
  if (home.add_metrics(head_.get().value_or(newest_head(home.contents())).run_id, step, metrics)) {
    // Where a live job may own the run, pruning is left to that one.
    if (rules.keep_best && (repository_.job() > 0 || !home.shared_place())) prune();
  } else if (earns_a_place(metrics, value_to_beat(home.history(), rules), rules)) {
    report_({.kind = Event::Kind::skipped,
             .step = step,
             .message = "its metric is among the best, but the step has no checkpoint "
                        "and its state is gone or in mid-update. Report a step's metrics "
                        "before the next update begins"});
  }
}

bool HistoryWriter::has_step(Step step) {
  const auto own = run_id();
  return !own.empty() && std::ranges::any_of(repository_.lock().history(), [&](const Entry& entry) {
    return entry.step() == step && entry.manifest.run_id == own;
  });
}

bool HistoryWriter::would_rank(const Metrics& metrics) {
  const auto& history = repository_.lock().history();
  const bool is_same_run = newest(history) != nullptr && history.back().manifest.run_id == run_id();
  to_beat_.set(is_same_run ? value_to_beat(history, retention_of(settings_)) : std::nullopt);
  return may_rank(metrics);
}

bool HistoryWriter::may_be_irreplaceable(const Manifest& save) {
  return is_irreplaceable(save, to_beat_.get(), retention_of(settings_));
}

bool HistoryWriter::may_rank(const Metrics& metrics) {
  return earns_a_place(metrics, to_beat_.get(), retention_of(settings_));
}

}  // namespace stepkeep
