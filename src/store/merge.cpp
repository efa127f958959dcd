#include "store/merge.hpp"

#include <algorithm>
#include <ranges>

#include "policy/contract.hpp"

namespace stepkeep {
namespace {

Journal join_journals(const Journal& folder, Journal mirror) {
  std::set<Rollback> rollbacks(folder.rollbacks.begin(), folder.rollbacks.end());
  rollbacks.insert(mirror.rollbacks.begin(), mirror.rollbacks.end());
  auto joined = folder;
  joined.rollbacks.assign(rollbacks.begin(), rollbacks.end());
  joined.late_metrics.merge(mirror.late_metrics);
  joined.passed_over.merge(mirror.passed_over);
  return joined;
}

Catalog merge_under(Journal journal, Catalog both, const Catalog& mirror) {
  both.journal = std::move(journal);
  auto found = std::exchange(both.history, {});
  std::set<std::string> ids;
  for (const auto& entry : found) ids.insert(entry.manifest.id);
  std::ranges::copy_if(mirror.history, std::back_inserter(found), [&](const Entry& entry) {
    return entry.problem || !ids.contains(entry.manifest.id);
  });
  std::ranges::sort(found, is_older);
  std::ranges::copy(mirror.abandoned, std::back_inserter(both.abandoned));
  apply_journal(std::move(found), both);
  return both;
}

/// The mirror's own journal may not know yet that a rollback has been undone.
void revive_restored(Catalog& mirror, const Journal& folder) {
  for (auto& entry : std::exchange(mirror.abandoned, {})) {
    const bool is_back = std::ranges::any_of(folder.rollbacks,
                                             [&](const Rollback& rollback) {
                                               return is_restored(entry, rollback);
                                             }) &&
                         !is_abandoned(entry, folder.rollbacks) &&
                         !mirror.journal.passed_over.contains(passed_over_key(entry));
    (is_back ? mirror.history : mirror.abandoned).push_back(std::move(entry));
  }
  std::ranges::sort(mirror.history, is_older);
}

/// Earlier releases recorded a fallback as they did a rollback, with no `target`. Such an entry
/// does not hold against a mirror that has come further on another host, unless this one has gone
/// on.
bool is_stale_fallback(const Rollback& rollback, const Catalog& folder, const Catalog& mirror) {
  const auto* theirs = newest(mirror.history);
  const auto* own = newest(folder.history);
  return rollback.target.empty() && theirs != nullptr &&
         is_abandoned(*theirs, std::span(&rollback, 1)) && !contains(folder.set_aside, *theirs) &&
         !contains(folder.abandoned, *theirs) &&
         (own == nullptr || own->manifest.generation < rollback.generation);
}

}  // namespace

Catalog merge(const Catalog& folder, Catalog mirror) {
  revive_restored(mirror, folder.journal);
  move_passed_over(mirror, folder.journal.passed_over);
  auto journal = folder.journal;
  std::erase_if(journal.rollbacks, [&](const Rollback& rollback) {
    return is_stale_fallback(rollback, folder, mirror);
  });
  auto both = merge_under(join_journals(journal, mirror.journal), folder, mirror);

  const auto rollbacks = std::views::reverse(journal.rollbacks);
  const auto news = std::ranges::find_if(rollbacks, [&](const Rollback& rollback) {
    return !rollback.target.empty() && std::ranges::count(mirror.journal.rollbacks, rollback) == 0;
  });
  if (news == rollbacks.end()) return both;
  // The run goes on from the folder's newest, or from the target if only the mirror still has that.
  const auto* own = newest(folder.history);
  for (const auto& copy : mirror.history) {
    if (copy.manifest.id == news->target && (own == nullptr || is_older(*own, copy))) own = &copy;
  }
  if (own == nullptr || !news->runs.contains(own->manifest.run_id) ||
      last_id(both.history) == own->manifest.id)
    return both;
  both.journal.rollbacks.push_back(rollback_to(both, *own));
  return merge_under(std::move(both.journal), folder, mirror);
}

Rollback rollback_to(const Catalog& catalog, const Entry& target) {
  return {.generation = generation_of(catalog) + 1,
          .from_generation = target.manifest.generation,
          .from_step = target.step(),
          .runs = runs_in(catalog),
          .target = target.manifest.id};
}

std::int64_t generation_of(const Catalog& catalog) {
  const auto& rollbacks = catalog.journal.rollbacks;
  return std::max(rollbacks.empty() ? 0 : rollbacks.back().generation,
                  catalog.history.empty() ? 0 : catalog.history.back().manifest.generation);
}

std::set<std::string> runs_in(const Catalog& catalog) {
  auto runs = runs_in(catalog.history);
  runs.merge(runs_in(catalog.abandoned));
  runs.merge(runs_in(catalog.set_aside));
  return runs;
}

std::string passed_over_key(const Entry& copy) {
  return cat(copy.path.filename(), ' ', copy.manifest.id);
}

void move_passed_over(Catalog& mirror, const std::set<std::string>& keys) {
  for (auto& entry : std::exchange(mirror.history, {})) {
    (keys.contains(passed_over_key(entry)) ? mirror.abandoned : mirror.history)
        .push_back(std::move(entry));
  }
}

std::string mirror_digest(const std::string& address) {
  return address.empty() ? "" : short_digest(address);
}

bool is_earlier_attempt(const History& folder, const History& mirror, const std::string& address) {
  if (newest(folder) == nullptr || newest(mirror) == nullptr) return folder.empty();
  const auto& own = folder.back().manifest;
  const auto& other = mirror.back().manifest;
  const bool is_the_same_job =
      differences(contract_of(own), contract_of(other)).empty() &&
      std::ranges::equal(std::views::keys(own.items), std::views::keys(other.items));
  // One that was saved without a mirror gives way only to a run that has come as far.
  const bool belongs_here =
      own.mirror.empty() ? own.step <= other.step : own.mirror == mirror_digest(address);
  return is_the_same_job && belongs_here && own.created_at < other.created_at;
}

}  // namespace stepkeep
