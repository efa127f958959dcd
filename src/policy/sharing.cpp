#include "policy/sharing.hpp"

#include <algorithm>
#include <ranges>

#include "policy/retention.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t most_folders = 4;

}  // namespace

Originals originals_for(History history, const Entry& save, const Retention& rules) {
  const auto added = history.insert(std::ranges::upper_bound(history, save, is_older), save);
  Originals originals;
  for (const auto* entry : two_newest_whole(history, to_prune(history, rules))) {
    if (entry != &*added && originals.kept_apart.empty())
      originals.kept_apart = entry->path.filename();
  }
  for (const auto& entry : std::views::reverse(history)) {
    if (&entry != &*added && !entry.problem && originals.folders.size() < most_folders)
      originals.folders.push_back(entry.path.filename());
  }
  return originals;
}

Originals originals_for_copy(const History& history, const Entry& copy, const std::string& file) {
  Originals originals;
  for (const auto& entry : history) {
    if (entry.is_whole() && entry.name != copy.name) originals.kept_apart = entry.path.filename();
  }
  const auto consider = [&, &digest = copy.checksums.at(file)](const Entry& entry) {
    const auto recorded = entry.checksums.find(file);
    if (entry.name != copy.name && recorded != entry.checksums.end() &&
        recorded->second == digest && originals.folders.size() < most_folders)
      originals.folders.push_back(entry.path.filename());
  };
  // Neighbours come first. They were written last, so a damaged original is not chosen again.
  const auto place = std::ranges::upper_bound(history, copy, is_older);
  std::for_each(place, history.end(), consider);
  std::for_each(std::reverse_iterator(place), history.rend(), consider);
  return originals;
}

std::vector<const Entry*> two_newest_whole(const History& history,
                                           const std::vector<const Entry*>& dropped) {
  std::vector<const Entry*> found;
  for (const auto& entry : std::views::reverse(history)) {
    if (found.size() == 2) break;
    if (entry.is_whole() && std::ranges::count(dropped, &entry) == 0) found.push_back(&entry);
  }
  return found;
}

}  // namespace stepkeep
