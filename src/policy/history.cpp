#include "policy/history.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <tuple>

#include "base/fail.hpp"
#include "format/names.hpp"

#include "format/names.hpp"

namespace stepkeep {

bool Entry::has_sha256_sums() const { return checksums.contains(names::sha256_sums); }

std::uint64_t Entry::bytes_of(std::string_view file) const {
  if (const auto found = manifest.files.find(file); found != manifest.files.end())
    return found->second;
  if (file == names::manifest) return manifest_bytes;
  std::uint64_t bytes = 0;
  for (const auto& [listed, digest] : checksums) {
    if (listed != file)
      bytes += line_bytes(file == names::checksums ? Hash::xxh128 : Hash::sha256, listed);
  }
  return bytes;
}

bool is_older(const Entry& left, const Entry& right) {
  const auto key = [](const Entry& entry) {
    const auto& save = entry.manifest;
    // Format 1 has nothing else that orders the saves of one step.
    const auto time = save.lineage.sequence == 0 ? std::string_view(save.created_at) : "";
    // A partial save, or a user's copy, comes before the checkpoint that it was made from.
    return std::tuple(position_of(entry), !save.partial, save.lineage.sequence, time,
                      entry.name == save.folder, std::string_view(entry.name));
  };
  return key(left) < key(right);
}

bool is_ahead(const Entry& entry, const Entry& point) {
  return position_of(entry) > position_of(point);
}

bool is_saved_again(const Manifest& earlier, const Manifest& later) {
  // Until the first epoch has ended, a `save` of the loop's own is not known to be in mid-epoch.
  return (earlier.is_mid_epoch || earlier.epoch == 0) && later.epoch > earlier.epoch &&
         later.step == earlier.step && later.folder == earlier.folder && earlier.tag.empty() &&
         later.run_id == earlier.run_id && later.lineage.branch == earlier.lineage.branch;
}

bool contains(const History& history, const Entry& entry) {
  return std::ranges::any_of(
      history, [&](const Entry& each) { return each.manifest.id == entry.manifest.id; });
}

std::set<std::string> runs_in(const History& history) {
  std::set<std::string> runs;
  for (const auto& entry : history) {
    if (!entry.problem) runs.insert(entry.manifest.run_id);
  }
  return runs;
}

const Entry* newest(const History& history) {
  return history.empty() || history.back().problem ? nullptr : &history.back();
}

std::string last_id(const History& history) {
  return newest(history) != nullptr ? history.back().manifest.id : "none";
}

const Entry* newest_healthy(const History& history) {
  for (const auto& entry : std::views::reverse(history)) {
    if (entry.is_healthy()) return &entry;
  }
  return nullptr;
}

const Entry* find_named(const History& history, std::string_view name) {
  const auto found = std::ranges::find(history.rbegin(), history.rend(), name, &Entry::name);
  return found == history.rend() ? nullptr : &*found;
}

std::vector<const Entry*> ranked(const History& history, const Retention& rules) {
  std::vector<const Entry*> entries;
  for (const auto& entry : history) {
    const auto metric = entry.manifest.metrics.find(rules.best_metric);
    if (entry.is_healthy() && entry.manifest.run_id == history.back().manifest.run_id &&
        metric != entry.manifest.metrics.end() && !std::isnan(metric->second)) {
      entries.push_back(&entry);
    }
  }
  std::ranges::stable_partition(entries,
                                [](const Entry* entry) { return !entry->manifest.partial; });
  std::ranges::stable_sort(
      entries, [&](double left, double right) { return is_better(left, right, rules.best_mode); },
      [&](const Entry* entry) { return entry->manifest.metrics.at(rules.best_metric); });
  return entries;
}

bool is_better(double left, double right, BestMode mode) {
  return mode == BestMode::min ? left < right : left > right;
}

}  // namespace stepkeep
