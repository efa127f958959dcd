#include "run/keeper.hpp"

#include "fail.hpp"
#include "format/names.hpp"
#include "policy/contract.hpp"
#include "policy/retention.hpp"
#include "settings/validate.hpp"
#include "transfer/checkpoint_reader.hpp"
#include "transfer/parallel.hpp"
#include "transfer/seal.hpp"

namespace stepkeep {

Keeper::Keeper(const Settings& settings, const Environment& environment, Reporter& reporter,
               Team& team)
    : settings_(settings),
      environment_(environment),
      disk_(environment.disk),
      team_(team),
      reporter_(reporter),
      rules_(retention_of(settings)) {
  mirror();  // A build that cannot mirror says so at once.
}

RunWriter& Keeper::folder() {
  if (folder_) {
    folder_->refresh();
    return *folder_;
  }
  auto opened = std::make_unique<RunWriter>(disk_, settings_.dir, settings_.commit,
                                            RunWriter::Purpose::train, reporter_.inbox());
  if (opened->mode() == CommitMode::marker && settings_.on_existing == OnExisting::replace) {
    fail(ErrorCode::invalid_setting, "on_existing=replace needs to rename folders, which the ",
         "file system of ", settings_.dir, " cannot do");
  }
  return *(folder_ = std::move(opened));
}

RunWriter& Keeper::whole_run() {
  auto& run = folder();
  run.know_mirror(seen_in_mirror());
  return run;
}

void Keeper::close() {
  if (mirror_) {
    mirror_->finish([] {});
    seen_before_close_ = mirror_->planner().last_seen();
  }
  mirror_.reset();
  has_spared_ = false;
  folder_.reset();
}

Mirror* Keeper::mirror() {
  if (!mirror_ && !settings_.mirror.empty()) {
    mirror_ = std::make_unique<Mirror>(settings_, environment_, team_, reporter_.inbox());
  }
  return mirror_.get();
}

Catalog Keeper::seen_in_mirror() {
  if (!mirror_ && seen_before_close_) return *seen_before_close_;
  return mirror() != nullptr ? mirror()->planner().seen() : Catalog();
}

Entry Keeper::fetch(const Entry& remote, const Progress& progress) {
  const auto began = environment_.now();
  auto& run = whole_run();
  if (const auto problem = names::entry_name_problem(remote.name); !problem.empty()) {
    fail(ErrorCode::malformed, remote.path, " cannot name a checkpoint: ", problem);
  }
  const auto* holder = find_named(run.history(), remote.name);
  if (holder != nullptr && is_ahead(*holder, remote) && !holder->manifest.partial &&
      why_unusable(disk_, *holder, {}, thread_count(settings_.threads)).empty()) {
    fail(ErrorCode::already_exists, remote.path, " has been replaced by ", holder->path,
         ", which is newer and good. To load it all the same, download it elsewhere");
  }
  // What has the name gives way only once the download is verified, if folders can be renamed.
  const bool is_taken = holder != nullptr;
  const auto landing = run.mode() == CommitMode::marker ? Landing::supersede : Landing::replace;
  Admission admission{.entry = remote,
                      .staged = run.stage(remote.name, is_taken ? landing : Landing::add)};
  auto& entry = admission.entry;
  entry.path = settings_.dir / remote.name;
  try {
    mirror()->download(remote, admission.staged, progress);
    run.set_aside(entry.name, "the mirror's checkpoint of that name takes its place");
    entry.manifest.metrics = {};  // So that those which came late count as news, and are recorded.
    run.publish(admission.staged, entry, Landing::add);
  } catch (...) {
    abandon(admission);
    throw;
  }
  run.add_metrics(entry.manifest.run_id, entry.step(),
                  entry.manifest.metrics = remote.manifest.metrics);
  reporter_.post({Event::Kind::downloaded, entry.step(), entry.path, cat("from ", remote.path),
                  entry.manifest.bytes(), environment_.now() - began});
  return entry;
}

void Keeper::fetch_best(const Progress& progress) {
  if (!rules_.keep_best || mirror() == nullptr) return;
  const auto history = whole_run().overall().history;
  const auto best = ranked(history, rules_);
  if (best.empty() || !is_remote(*best.front())) return;
  if (find_named(folder_->history(), best.front()->name) != nullptr) return;  // It is replaced.
  try {
    fetch(*best.front(), progress);
  } catch (const Error& error) {
    if (!is_damage(error.code())) throw;
    reporter_.post({.step = best.front()->step(), .message = error.what()});
  }
}

void Keeper::prune_spared() {
  if (has_spared_) prune("");
}

void Keeper::follow(Lineage lineage) {
  lineage_ = std::move(lineage);
  to_beat_.reset();
}

void Keeper::stamp(Manifest& manifest) {
  const auto& run = *folder_;
  if (!lineage_ || lineage_->generation < run.generation()) lineage_ = newest_lineage(run);
  manifest.generation = lineage_->generation;
  if (settings_.on_existing == OnExisting::replace && goes_behind(run.history(), manifest)) {
    lineage_ = new_lineage(run);
  }
  manifest.id = names::random_id();
  manifest.run_id = lineage_->run_id;
  manifest.generation = lineage_->generation;
  manifest.created_at = timestamp_now();
  manifest.retention = rules_;
  manifest.pointer = settings_.pointer;
}

Keeper::Admission Keeper::admit(Manifest manifest) {
  auto& run = folder();
  stamp(manifest);
  const auto name = manifest.folder;
  const auto landing =
      decide_landing(run.history(), manifest, settings_.on_existing, uncommitted_id_);
  if (landing != Landing::skip) {
    // Not inside the braces: if it threw there, GCC 14 would destroy the nested entry twice.
    auto staged = run.stage(name, landing);
    return {.entry = {.path = settings_.dir / name, .name = name, .manifest = std::move(manifest)},
            .landing = landing,
            .staged = std::move(staged)};
  }
  // A checkpoint stands in for a save only if it is whole and of the same run.
  const auto& existing = *find_named(run.history(), name);
  CheckpointReader reader(disk_, existing);
  require_contract(existing, {.pinned = manifest.contract}, settings_.accept_changes);
  reader.verify(thread_count(settings_.threads));
  return {.entry = existing, .landing = landing};
}

Manifest Keeper::publish(const Admission& admission, std::vector<Contribution> contributions) {
  auto entry = seal(disk_, admission.staged, admission.entry, std::move(contributions), settings_);
  auto manifest = entry.manifest;
  if (admission.landing == Landing::replace) require_no_worse(folder_->history(), manifest);
  uncommitted_id_ = manifest.id;
  folder_->publish(admission.staged, std::move(entry), admission.landing);
  uncommitted_id_.clear();
  return manifest;
}

void Keeper::abandon(const Admission& admission) noexcept {
  best_effort([&] { folder_->commit().abandon(admission.staged); });
  best_effort([&] { folder_->refresh(); });
}

void Keeper::tidy_after(const Admission& admission, bool prunes) {
  if (mirror_) mirror_->planner().allow_pruning(prunes);
  if (admission.landing == Landing::replace) folder_->drop_replaced(admission.entry.name);
  if (prunes) prune(admission.entry.name);
}

void Keeper::prune(const std::string& spared) {
  auto dropped = to_prune(folder_->history(), rules_);
  std::erase_if(dropped, [&](const Entry* entry) { return entry->name == spared; });
  has_spared_ = std::erase_if(dropped, [&](const Entry* entry) {
                  return mirror_ && mirror_->planner().is_uploading(*entry);
                }) > 0;
  folder_->prune(dropped);
  const std::scoped_lock guard(to_beat_mutex_);
  to_beat_ = value_to_beat(folder_->history(), rules_);
}

void Keeper::add_metrics(Step step, const Metrics& metrics, bool prunes) {
  auto& run = folder();
  const auto run_id = lineage_ ? lineage_->run_id : newest_lineage(run).run_id;
  if (run.add_metrics(run_id, step, metrics)) {
    if (rules_.keep_best && prunes) prune("");
  } else if (earns_a_place(metrics, value_to_beat(run.history(), rules_), rules_)) {
    reporter_.post({.kind = Event::Kind::skipped,
                    .step = step,
                    .message = "its metric is among the best, but the step has no checkpoint "
                               "and its state is gone or in mid-update"});
  }
}

void Keeper::add_metrics_as_guest(Step step, const Metrics& metrics) {
  const bool was_open = is_open();
  auto* run = &folder();
  const auto borrowed = was_open ? nullptr : std::move(folder_);
  run->add_metrics(newest_lineage(*run).run_id, step, metrics);
}

bool Keeper::would_rank(const Metrics& metrics) {
  const auto& history = folder().history();
  const bool same_run =
      lineage_ && !history.empty() && history.back().manifest.run_id == lineage_->run_id;
  to_beat_ = same_run ? value_to_beat(history, rules_) : std::nullopt;
  return earns_a_place(metrics, to_beat_, rules_);
}

bool Keeper::may_rank(const Metrics& metrics) {
  const std::scoped_lock guard(to_beat_mutex_);
  return earns_a_place(metrics, to_beat_, rules_);
}

}  // namespace stepkeep
