#include "policy/retention.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <span>
#include <utility>

namespace stepkeep {
namespace {

bool is_replaced(const Entry& entry, const History& history) {
  return !entry.problem && std::ranges::any_of(history, [&](const Entry& other) {
    return other.name == entry.name && is_older(entry, other) && other.is_healthy() &&
           (entry.manifest.partial || !other.manifest.partial);
  });
}

/// A mirror gets both saves of such a step.
bool has_been_saved_again(const Entry& entry, const History& history) {
  if (entry.is_exempt()) return false;
  for (const auto& next : std::span(&entry + 1, history.data() + history.size())) {
    if (next.step() != entry.step()) break;
    if (next.is_healthy() && is_saved_again(entry.manifest, next.manifest)) return true;
  }
  return false;
}

std::set<const Entry*> first_of_two_saves(const History& history) {
  std::set<const Entry*> found;
  for (const auto& entry : history) {
    if (has_been_saved_again(entry, history)) found.insert(&entry);
  }
  return found;
}

std::vector<const Entry*> best_kept(const History& history, const Retention& rules) {
  auto best = ranked(history, rules);
  std::erase_if(best, [&](const Entry* entry) {
    return entry->is_exempt() || has_been_saved_again(*entry, history);
  });
  best.resize(std::min(best.size(), static_cast<std::size_t>(rules.keep_best.value_or(0))));
  return best;
}

/// Spans count from 1970, so that what has been pruned never changes which is the first of one.
void keep_first_of_each_span(const History& history, double span, std::set<const Entry*>& kept) {
  std::set<double> spans;
  for (const auto& entry : history) {
    if (entry.is_exempt() || !entry.is_healthy() || entry.manifest.partial ||
        has_been_saved_again(entry, history))
      continue;
    const auto seconds = seconds_of(entry.manifest.created_at);
    if (!seconds || spans.insert(std::floor(*seconds / span)).second) kept.insert(&entry);
  }
}

/// For a `best_metric` that no checkpoint has, such as a misspelt one.
void keep_what_ranked_before(const History& history, const Retention& rules,
                             std::set<const Entry*>& kept) {
  std::map<std::string, const Retention*> earlier;  // By metric.
  for (const auto& entry : history) {
    const auto& recorded = entry.manifest.retention;
    if (!recorded.best_metric.empty()) earlier[recorded.best_metric] = &recorded;
  }
  for (const auto& [metric, recorded] : earlier) {
    for (const auto* entry : best_kept(history, *recorded)) kept.insert(entry);
    for (const auto* entry : ranked(history, *recorded)) {
      if (entry->manifest.retention.best_metric != rules.best_metric) kept.insert(entry);
    }
  }
}

bool is_automatic(const Entry& entry) { return entry.manifest.is_automatic; }

bool is_milestone(const Entry& entry, const Retention& rules) {
  return rules.keep_every_steps && entry.is_healthy() && !is_automatic(entry) &&
         entry.step() % *rules.keep_every_steps == 0;
}

}  // namespace

std::vector<const Entry*> to_prune(const History& history, const Retention& rules, bool replaces) {
  constexpr std::int64_t automatic_saves_kept = 2;
  const auto outdated = first_of_two_saves(history);
  if (!rules.prunes() && !replaces && std::ranges::none_of(history, is_automatic))
    return {outdated.begin(), outdated.end()};
  const auto best = best_kept(history, rules);
  std::set<const Entry*> kept(best.begin(), best.end());
  const auto ranking = ranked(history, rules);
  if (ranking.empty() && !rules.best_metric.empty()) keep_what_ranked_before(history, rules, kept);
  if (!ranking.empty() && !rules.prunes()) kept.insert(ranking.front());
  const auto keep_newest = [&](std::int64_t count, const auto& qualifies) {
    for (auto entry = history.rbegin(); entry != history.rend() && count > 0; ++entry) {
      if (entry->is_exempt() || outdated.contains(&*entry) || !qualifies(*entry)) continue;
      kept.insert(&*entry);
      --count;
    }
  };
  keep_newest(rules.keep_last.value_or(1),
              [](const Entry& entry) { return entry.is_healthy() && !is_automatic(entry); });
  keep_newest(rules.keep_last.value_or(automatic_saves_kept), [&](const Entry& entry) {
    return entry.is_healthy() && (rules.keep_last || is_automatic(entry));
  });
  keep_newest(1, [](const Entry& entry) { return entry.is_whole(); });
  keep_newest(1, [](const Entry& entry) { return !entry.is_healthy(); });
  if (rules.keep_every_seconds) keep_first_of_each_span(history, *rules.keep_every_seconds, kept);

  std::vector<const Entry*> dropped;
  for (const auto& entry : history) {
    const bool is_kept = (!rules.prunes() && !is_automatic(entry)) || is_milestone(entry, rules) ||
                         entry.is_exempt() || kept.contains(&entry);
    if (!is_kept || outdated.contains(&entry) || (replaces && is_replaced(entry, history)))
      dropped.push_back(&entry);
  }
  return dropped;
}

bool is_irreplaceable(const Manifest& save, std::optional<double> to_beat, const Retention& rules) {
  return !save.tag.empty() || is_milestone({.manifest = save}, rules) ||
         earns_a_place(save.metrics, to_beat, rules);
}

std::optional<double> value_to_beat(const History& history, const Retention& rules) {
  const auto best = best_kept(history, rules);
  if (best.empty() || std::cmp_less(best.size(), rules.keep_best.value_or(0))) return std::nullopt;
  return best.back()->manifest.metrics.at(rules.best_metric);
}

bool earns_a_place(const Metrics& metrics, std::optional<double> to_beat, const Retention& rules) {
  const auto metric = metrics.find(rules.best_metric);
  if (!rules.keep_best || metric == metrics.end() || std::isnan(metric->second)) return false;
  return !to_beat || is_better(metric->second, *to_beat, rules.best_mode);
}

}  // namespace stepkeep
