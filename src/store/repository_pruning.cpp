// The Repository's calls that free space: pruning, shedding and sharing.

#include <algorithm>

#include "policy/retention.hpp"
#include "policy/shedding.hpp"
#include "settings/validate.hpp"
#include "store/merge.hpp"
#include "store/repository.hpp"

namespace stepkeep {
namespace {

/// The newest whole checkpoint of the run's line that the mirror holds.
std::optional<Entry> last_mirrored(const Catalog& home, const Catalog& mirror) {
  if (!are_related(home, mirror)) return std::nullopt;
  const auto line = merge(home, mirror).history;
  std::optional<Entry> last;
  for (const auto& entry : mirror.history) {
    if (entry.is_whole() && contains(line, entry)) last = entry;
  }
  return last;
}

}  // namespace

bool Repository::Pruning::protects(const Entry& entry) const {
  return std::ranges::any_of(protected_ids,
                             [&](const auto& each) { return each.second == entry.manifest.id; });
}

std::vector<const Entry*> Repository::dropped_from(const History& history) const {
  return to_prune(history, retention_of(settings_), settings_.on_existing == OnExisting::replace);
}

History Repository::expendable(const History& history) const {
  History entries;
  for (const auto* entry : dropped_from(history)) entries.push_back(*entry);
  return entries;
}

History Repository::to_delete_now(const History& history) {
  const auto pruning = pruning_.lock();
  if (pruning->is_paused) return {};
  auto entries = expendable(history);
  const auto is_protected = [&](const Entry& entry) { return pruning->protects(entry); };
  pruning->is_deferred |= std::erase_if(entries, is_protected) > 0;
  return entries;
}

void Repository::prune_home(const std::string& spared_id) {
  auto entries = to_delete_now(home_->history());
  std::erase_if(entries, [&](const Entry& entry) { return entry.manifest.id == spared_id; });
  home_->remove(entries);
  if (settings_.keep_full_last) {
    const auto mirror = known_mirror();
    shed_in_home(plan_shedding(home_->contents(), environment_.disk, mirror_ ? &mirror : nullptr));
  }
  separate_newest();
}

void Repository::prune_mirror(const History& folder) {
  const auto entries = to_delete_now(mirror_->catalog().history);
  mirror_->remove(entries);
  for (const auto& entry : entries) {
    report_({.kind = Event::Kind::pruned,
             .step = entry.step(),
             .message = cat("from the mirror, ", entry.path)});
  }
  if (!settings_.keep_full_last) return;
  for (const auto& plan : plan_shedding(mirror_->catalog(), mirror_->files(), nullptr)) {
    const auto is_it = [&](const Entry& each) { return is_same_save(each, plan.entry); };
    if (std::ranges::none_of(folder, is_it) && mirror_->shed(plan)) report_shed(plan);
  }
}

std::vector<Shedding> Repository::plan_shedding(const Catalog& tier, Disk files,
                                                const Catalog* mirror) {
  const auto dropped = dropped_from(tier.history);
  const std::set<const Entry*> is_dropped(dropped.begin(), dropped.end());
  History kept;
  std::ranges::copy_if(tier.history, std::back_inserter(kept),
                       [&](const Entry& entry) { return !is_dropped.contains(&entry); });
  auto entries = to_shed(kept, retention_of(settings_));
  if (entries.empty()) return {};
  const auto mirrored = mirror != nullptr ? last_mirrored(tier, *mirror) : std::nullopt;
  if (const auto pruning = pruning_.lock(); pruning->is_paused) {
    entries.clear();
  } else {
    std::erase_if(entries, [&](const Entry* entry) {
      return pruning->too_damaged_to_shed.contains(entry->path);
    });
    const auto must_wait = [&](const Entry* entry) {
      return pruning->protects(*entry) ||
             (mirror != nullptr && !(mirrored && is_ahead(*mirrored, *entry)));
    };
    pruning->is_deferred |= std::erase_if(entries, must_wait) > 0;
  }
  std::vector<Shedding> plans;
  for (const auto* entry : entries) {
    try {
      if (auto plan = stepkeep::plan_shedding(files, *entry)) plans.push_back(std::move(*plan));
    } catch (const Error& error) {
      if (!is_damage(error.code())) throw;
      report_({.step = entry->step(), .message = cat("it is not shed: ", error.what())});
      pruning_.lock()->too_damaged_to_shed.insert(entry->path);
    }
  }
  return plans;
}

void Repository::shed_in_home(const std::vector<Shedding>& plans) {
  for (const auto& plan : plans) {
    if (home_->shed(plan)) report_shed(plan);
  }
}

void Repository::report_shed(const Shedding& plan) {
  report_({Event::Kind::shed, plan.entry.step(), plan.entry.path,
           cat(join(plan.items), ", ", format_bytes(plan.bytes))});
}

Originals Repository::originals_for(const Entry& save) const {
  return stepkeep::originals_for(home_->history(), save, retention_of(settings_));
}

void Repository::separate_newest() try {
  const auto& history = home_->history();
  const auto pair = two_newest_whole(history, dropped_from(history));
  if (pair.size() == 2) home_->separate(*pair[1], *pair[0]);
} catch (const Error& error) {
  if (error.code() == ErrorCode::locked) throw;
  report_({.message = cat("the two newest checkpoints still share a file: ", error.what())});
}

}  // namespace stepkeep
