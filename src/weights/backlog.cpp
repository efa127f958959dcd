#include "weights/backlog.hpp"

#include <algorithm>

namespace stepkeep {
namespace {

bool is_unchanged(Disk disk, const Entry& entry) {
  const auto now = read_entry(Disk(disk.file_system().uncached()), entry.path);
  return now && now->problem.has_value() == entry.problem.has_value() && is_same_save(*now, entry);
}

}  // namespace

Backlog::Backlog(std::shared_ptr<RunReader> run, std::optional<Step> after) : run_(std::move(run)) {
  const auto view = run_->view();
  const auto& history = view.catalog().history;
  std::string last_name;
  for (const auto& entry : history) {
    if (entry.problem || (after && entry.step() > *after)) continue;
    ids_.insert(entry.manifest.id);
    if (entry.manifest.tag.empty()) last_name = entry.name;
  }
  for (const auto& entry : history) {
    if (entry.problem && (!after || entry.name < last_name)) damaged_.insert(entry.name);
  }
}

std::optional<Backlog::Turn> Backlog::next() {
  while (!turns_.empty() && is_done(turns_.front().entry)) turns_.pop_front();
  if (!can_spare_a_look()) look();
  return turns_.empty() ? std::nullopt : std::optional(turns_.front());
}

void Backlog::mark_done(const Entry& entry) {
  entry.problem ? damaged_.insert(entry.name) : ids_.insert(entry.manifest.id);
}

bool Backlog::is_done(const Entry& entry) const {
  return entry.problem ? damaged_.contains(entry.name) : ids_.contains(entry.manifest.id);
}

bool Backlog::can_spare_a_look() {
  const auto before = std::exchange(revision_, std::nullopt);
  // A new commit may take either title away, and need not change the revision.
  if (turns_.empty() || turns_.front().info.latest || turns_.front().info.best) return false;
  bool holds = false;
  run_->interruptibly(run_->interrupt, [&] {
    auto now = run_->tier().revision();
    holds = now == before && is_unchanged(run_->disk(), turns_.front().entry);
    if (!holds) drop_last_look();  // In case the next one fails.
    revision_ = std::move(now);
  });
  return holds;
}

void Backlog::look() {
  const auto final_before = run_->tier().final_id();
  const auto view = run_->view();
  queue_turns(view);
  if (!turns_.empty()) return;
  // An id that was set after the view was made may be that of a commit which the view lacks.
  const auto id = run_->tier().final_id();
  is_over_ = id == last_id(view.catalog().history) ||
             (!id.empty() && id == final_before && ends_with_lost(id, view.catalog()));
}

void Backlog::queue_turns(const RunView& view) {
  const auto& history = view.catalog().history;
  auto infos = view.describe();
  std::multimap<std::string, Turn> damaged;
  std::vector<Turn> whole;
  std::set<std::string> told;  // A name is used again once its damaged checkpoint is set aside.
  for (std::size_t i = 0; i < history.size(); ++i) {
    const auto& entry = history[i];
    if (is_done(entry)) {
      if (entry.problem) told.insert(entry.name);
    } else if (entry.problem) {
      damaged.emplace(entry.name, Turn{entry, std::move(infos[i])});
    } else {
      whole.push_back({entry, std::move(infos[i])});
    }
  }
  damaged_ = std::move(told);
  turns_.clear();
  auto next_damaged = damaged.begin();
  for (auto& turn : whole) {
    for (; next_damaged != damaged.end() && next_damaged->first < turn.entry.name; ++next_damaged)
      turns_.push_back(std::move(next_damaged->second));
    turns_.push_back(std::move(turn));
  }
  for (; next_damaged != damaged.end(); ++next_damaged)
    turns_.push_back(std::move(next_damaged->second));
}

/// Whether the run is over, which has finished with a checkpoint that is not its newest. Throws
/// once if no other error has told of that checkpoint.
bool Backlog::ends_with_lost(const std::string& id, const Catalog& catalog) {
  for (const auto* group : {&catalog.history, &catalog.abandoned, &catalog.set_aside}) {
    const auto has_id = [&](const Entry& entry) { return entry.manifest.id == id; };
    if (std::ranges::any_of(*group, has_id)) return false;  // It was rolled back, or continued.
  }
  if (id == last_id({})) return false;
  if (!ids_.insert(id).second || !damaged_.empty()) return true;
  fail(ErrorCode::file_list_mismatch, "the checkpoint with which ", run_->path(),
       " has finished is gone, or has lost its manifest or checksums");
}

}  // namespace stepkeep
