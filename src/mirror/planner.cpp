#include "mirror/planner.hpp"

#include <algorithm>
#include <ranges>

#include "fail.hpp"
#include "policy/retention.hpp"
#include "settings/validate.hpp"
#include "store/overall.hpp"

namespace stepkeep {
namespace {

std::set<std::string> runs_in(const Catalog& catalog) {
  std::set<std::string> runs;
  for (const auto* group : {&catalog.history, &catalog.abandoned, &catalog.set_aside}) {
    for (const auto& entry : *group) {
      if (!entry.problem) runs.insert(entry.manifest.run_id);
    }
  }
  return runs;
}

std::set<std::string> ids_in(const History& history) {
  std::set<std::string> ids;
  for (const auto& entry : history) ids.insert(entry.manifest.id);
  return ids;
}

/// What `on_existing=replace` has replaced in the run folder, now that its successor is here too.
bool is_replaced(const Entry& entry, const History& history) {
  return !entry.problem && std::ranges::any_of(history, [&](const Entry& other) {
    return other.name == entry.name && is_older(entry, other);
  });
}

}  // namespace

Planner::Planner(const Settings& settings, Disk disk, Bucket& bucket, Listener report)
    : settings_(settings),
      disk_(disk),
      report_(std::move(report)),
      remote_(bucket, settings.mirror) {}

Catalog Planner::read() {
  auto remote = remote_.look();
  const std::scoped_lock guard(mutex_);
  return last_seen_ = std::move(remote);
}

Catalog Planner::seen() {
  if (!is_accepted_) accept_as_own();
  const std::scoped_lock guard(mutex_);
  return last_seen_;
}

void Planner::accept_as_own() {
  const std::scoped_lock guard(bucket_mutex_);
  const auto remote = read();
  const auto local_runs = runs_in(read_catalog(disk_, settings_.dir));
  auto remote_runs = runs_in(remote);
  const bool are_related =
      std::ranges::any_of(local_runs, [&](const auto& run) { return remote_runs.contains(run); });
  if (local_runs.empty() || are_related || settings_.on_existing == OnExisting::replace) {
    own_runs_.merge(remote_runs);
  }
  require_own(remote);
  is_accepted_ = true;
}

void Planner::require_own(const Catalog& remote) const {
  const auto* last = newest(remote.history);
  if (last == nullptr || own_runs_.contains(last->manifest.run_id)) return;
  fail(ErrorCode::already_exists, last->path, " belongs to another run than ", settings_.dir,
       " holds. Give each run a mirror of its own, or start from that one with an empty dir");
}

void Planner::tidy(const Catalog& local, const Catalog& remote) {
  auto kept = overall(
      {.history = {}, .abandoned = {}, .set_aside = {}, .journal = local.journal, .others = {}},
      remote);
  const auto held = ids_in(kept.history);
  std::erase_if(kept.journal.late_metrics, [&](const auto& late) {
    return !held.contains(late.first) && !local.journal.late_metrics.contains(late.first);
  });
  if (encode_journal(kept.journal) != encode_journal(remote.journal))
    remote_.write_journal(kept.journal);

  // Once this run has a checkpoint there, no other can commit one.
  remote_.clear_unfinished(
      [&](const auto& run) { return !held.empty() || own_runs_.contains(run); });
  if (uploaded_.empty()) return;  // As on disk, nothing is pruned before a successor is committed.
  const auto dropped = to_prune(kept.history, retention_of(settings_));
  for (const auto& entry : kept.history) {
    const bool is_gone =
        settings_.on_existing == OnExisting::replace && is_replaced(entry, kept.history);
    if (!is_gone && std::ranges::find(dropped, &entry) == dropped.end()) continue;
    remote_.remove(entry);
    report_({.kind = Event::Kind::pruned,
             .step = entry.step(),
             .message = cat("from the mirror, ", entry.path)});
    const std::scoped_lock guard(mutex_);
    std::erase_if(last_seen_.history, [&](const Entry& each) { return each.path == entry.path; });
  }
}

std::optional<Planner::Upload> Planner::next_upload() {
  const std::scoped_lock guard(bucket_mutex_);
  const auto remote = read();
  const auto local = read_catalog(disk_, settings_.dir);
  own_runs_.merge(runs_in(local));
  require_own(remote);
  tidy(local, remote);

  const auto both = overall(local, remote).history;
  const auto dropped = to_prune(both, retention_of(settings_));
  const auto mirrored = ids_in(remote.history);
  for (const auto& entry : std::views::reverse(both)) {
    const auto& id = entry.manifest.id;
    if (entry.problem || mirrored.contains(id) || uploaded_.contains(id)) continue;
    if (std::ranges::find(dropped, &entry) != dropped.end()) continue;
    {
      const std::scoped_lock brief(mutex_);
      uploading_ = id;
    }
    return Upload{.entry = entry, .folder = remote_.claim(entry)};
  }
  return std::nullopt;
}

void Planner::commit(const Upload& upload) {
  const std::scoped_lock guard(bucket_mutex_);
  require_own(read());
  if (!is_still_there(disk_, upload.entry)) {
    fail(ErrorCode::not_found, upload.entry.path, " was moved or replaced during its upload");
  }
  remote_.commit(upload.entry, upload.folder);
  uploaded_.insert(upload.entry.manifest.id);
}

bool Planner::is_uploading(const Entry& entry) const {
  const std::scoped_lock guard(mutex_);
  return !uploading_.empty() && entry.manifest.id == uploading_;
}

void Planner::end_upload() {
  const std::scoped_lock guard(mutex_);
  uploading_.clear();
}

}  // namespace stepkeep
