#include "mirror/planner.hpp"

#include <algorithm>
#include <ranges>

#include "fail.hpp"
#include "format/keywords.hpp"
#include "policy/retention.hpp"
#include "settings/validate.hpp"
#include "store/overall.hpp"

namespace stepkeep {
namespace {

std::set<std::string> runs_anywhere_in(const Catalog& catalog) {
  std::set<std::string> runs;
  for (const auto* group : {&catalog.history, &catalog.abandoned, &catalog.set_aside}) {
    runs.merge(runs_in(*group));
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
    return other.name == entry.name && is_older(entry, other) && other.is_healthy() &&
           (entry.manifest.partial || !other.manifest.partial);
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
  if (!last_seen()) accept(remote);
  for (const auto& entry : remote.history) {
    if (entry.problem || known_ids_.contains(entry.manifest.id)) continue;
    fail(ErrorCode::already_exists, entry.path, " has been uploaded by another job since this one ",
         "began. Give each run a mirror of its own, or restart to go on from there");
  }
  const std::scoped_lock guard(mutex_);
  return last_seen_.emplace(std::move(remote));
}

void Planner::accept(const Catalog& remote) {
  const auto local_runs = runs_anywhere_in(read_catalog(disk_, settings_.dir));
  const auto remote_runs = runs_anywhere_in(remote);
  const bool are_related =
      std::ranges::any_of(local_runs, [&](const auto& run) { return remote_runs.contains(run); });
  const bool starts_over = settings_.on_existing == OnExisting::replace &&
                           keyword_of(settings_.resume) == Keyword::never;
  if (!local_runs.empty() && !remote_runs.empty() && !are_related && !starts_over) {
    fail(ErrorCode::already_exists, settings_.mirror, " belongs to another run than ",
         settings_.dir,
         " holds. Give each run a mirror of its own, or start from that one with an empty dir");
  }
  known_ids_ = ids_in(remote.history);
}

Catalog Planner::seen() {
  if (auto remote = last_seen()) return std::move(*remote);
  const std::scoped_lock guard(bucket_mutex_);
  return read();
}

std::optional<Catalog> Planner::last_seen() const {
  const std::scoped_lock guard(mutex_);
  return last_seen_;
}

void Planner::tidy(const Catalog& local, const Catalog& remote) {
  // Going back can make a checkpoint wanted again that was pruned after its upload.
  const auto forks = local.journal.forks.size();
  if (std::exchange(forks_, forks) != forks) uploaded_.clear();
  auto kept = overall(
      {.history = {}, .abandoned = {}, .set_aside = {}, .journal = local.journal, .others = {}},
      remote);
  const auto held = ids_in(kept.history);
  std::erase_if(kept.journal.late_metrics, [&](const auto& late) {
    return !held.contains(late.first) && !local.journal.late_metrics.contains(late.first);
  });
  if (!remote.is_empty() && encode_journal(kept.journal) != encode_journal(remote.journal))
    remote_.write_journal(kept.journal);

  // Once this run has a checkpoint there, no other can commit one.
  const auto own_runs = runs_anywhere_in(local);
  remote_.clear_unfinished(
      [&](const auto& run) { return !held.empty() || own_runs.contains(run); });
  // As on disk, nothing is pruned before a successor is committed.
  if (uploaded_.empty() || !may_prune_) return;
  const auto dropped = to_prune(kept.history, retention_of(settings_));
  for (const auto& entry : kept.history) {
    const bool is_gone =
        settings_.on_existing == OnExisting::replace && is_replaced(entry, kept.history);
    if (!is_gone && std::ranges::find(dropped, &entry) == dropped.end()) continue;
    remote_.remove(entry);
    report_({.kind = Event::Kind::pruned,
             .step = entry.step(),
             .message = cat("from the mirror, ", entry.path)});
  }
}

std::optional<Planner::Upload> Planner::next_upload() {
  const std::scoped_lock guard(bucket_mutex_);
  auto remote = read();
  try {
    tidy(read_catalog(disk_, settings_.dir), remote);
  } catch (const Error& error) {
    report_({.message =
                 cat("the mirror could not be tidied: ", error.what())});  // Uploads matter more.
  }
  if (remote_.has_tidied()) remote = read();
  const auto both = overall(read_catalog(disk_, settings_.dir), remote).history;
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
    known_ids_.insert(id);
    return Upload{.entry = entry, .folder = remote_.claim(entry)};
  }
  return std::nullopt;
}

void Planner::commit(const Upload& upload) {
  const std::scoped_lock guard(bucket_mutex_);
  read();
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
