#include "store/overall.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "store/bucket.hpp"

namespace stepkeep {

bool is_remote(const Entry& entry) { return entry.path.native().starts_with(bucket_scheme); }

Journal join_journals(const Journal& local, const Journal& remote) {
  std::set<Fork> forks(local.forks.begin(), local.forks.end());
  forks.insert(remote.forks.begin(), remote.forks.end());
  Journal joined{.forks = {forks.begin(), forks.end()}, .late_metrics = local.late_metrics};
  joined.late_metrics.insert(remote.late_metrics.begin(), remote.late_metrics.end());
  return joined;
}

Catalog overall(const Catalog& local, const Catalog& remote) {
  Catalog both = local;
  both.journal = join_journals(local.journal, remote.journal);
  auto found = std::exchange(both.history, {});
  std::set<std::string> local_ids;
  for (const auto& entry : found) local_ids.insert(entry.manifest.id);
  std::ranges::copy_if(remote.history, std::back_inserter(found), [&](const Entry& entry) {
    return entry.problem || !local_ids.contains(entry.manifest.id);
  });
  std::ranges::sort(found, is_older);
  std::ranges::copy(remote.abandoned, std::back_inserter(both.abandoned));
  apply_journal(std::move(found), both);
  return both;
}

void add_spare_copies(History& candidates, const Catalog& remote) {
  std::map<std::string, const Entry*> copies;
  for (const auto& entry : remote.history) {
    if (entry.is_healthy() && !entry.manifest.partial) copies.emplace(entry.manifest.id, &entry);
  }
  for (auto& entry : std::exchange(candidates, {})) {
    const auto copy = copies.find(entry.manifest.id);
    if (copy != copies.end() && !is_remote(entry)) candidates.push_back(*copy->second);
    candidates.push_back(std::move(entry));
  }
}

}  // namespace stepkeep
