#include "policy/division.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "base/fail.hpp"
#include "format/names.hpp"

namespace stepkeep {

std::int64_t owner_of(Sharing sharing, const RankInfo& rank_info) {
  if (sharing == Sharing::replicated || sharing == Sharing::partitioned) return 0;
  return sharing == Sharing::per_rank ? rank_info.rank : rank_info.position;
}

std::vector<Assignment> divide(std::span<const Holding> holdings) {
  std::set<std::pair<std::int64_t, std::string>> written;
  std::set<std::int64_t> owners;
  std::vector<Assignment> assignments;
  for (const auto& holding : holdings) {
    auto& assignment = assignments.emplace_back(
        Assignment{.owner = holding.owner,
                   .part = std::nullopt,
                   .writes_the_rest = owners.insert(holding.owner).second});
    if (written.emplace(holding.owner, holding.slices).second) assignment.part = written.size() - 1;
  }
  for (auto& assignment : assignments) assignment.parts = written.size();
  return assignments;
}

std::vector<std::vector<std::string>> files_to_verify(const Manifest& manifest, std::size_t ranks) {
  const auto of_items = files_of_items(manifest);
  std::vector<std::vector<std::string>> shares(ranks);
  std::vector<std::string> for_anyone;
  for (const auto& [file, size] : manifest.files) {
    const bool is_an_items = of_items.contains(file);
    // Where chunk digests are damaged, that of the whole file decides.
    if (is_an_items && names::without_digests_suffix(file) != file) continue;
    const auto* part = is_an_items ? of_items.at(file) : nullptr;
    if (part == nullptr || std::cmp_not_equal(manifest.world_size, ranks)) {
      for_anyone.push_back(file);
    } else {
      shares[part->rank % ranks].push_back(file);
    }
  }
  std::ranges::stable_sort(for_anyone, std::greater{},
                           [&](const std::string& file) { return manifest.files.at(file); });
  for (std::size_t i = 0; i < for_anyone.size(); ++i) shares[i % ranks].push_back(for_anyone[i]);
  return shares;
}

void require_world(const Entry& entry, int size, OnWorldChange rule) {
  if (entry.manifest.world_size == size || rule == OnWorldChange::reshard) return;
  fail(ErrorCode::world_mismatch, entry.path, " was saved by ",
       count_of(entry.manifest.world_size, "rank"), ", and this run has ", size,
       ". Start as many again, or set on_world_change=reshard");
}

void require_positions(const Entry& entry, const std::string& item,
                       const std::set<std::int64_t>& live) {
  const auto& record = entry.manifest.items.at(item);
  if (record.sharing != Sharing::per_position || live == record.owners()) return;
  fail(ErrorCode::world_mismatch, entry.path, " holds ", item_label(item), " for ",
       count_of(record.owners().size(), "model-parallel position"), ", and this run has ",
       live.size(), live.size() == record.owners().size() ? " with other numbers" : "",
       ". Start with the saved positions: only tensors that are saved as slices, such as ",
       "DTensors, can be resharded");
}

void require_a_rank_for_each(const Entry& entry,
                             const std::vector<std::vector<std::string>>& unused) {
  std::map<std::string_view, std::size_t> refusals;
  std::vector<std::string> strays;
  for (const auto& names : unused) {
    for (const auto& name : names) {
      if (++refusals[name] == unused.size()) strays.push_back(name);
    }
  }
  if (strays.empty()) return;
  fail(ErrorCode::state_mismatch, entry.path, " holds ", join(strays),
       ", which no rank has. If they were removed on purpose, set keep_live=params");
}

std::optional<std::int64_t> saved_owner(const Manifest& manifest, const std::string& item,
                                        Sharing live, const RankInfo& rank_info) {
  const auto saved = manifest.items.at(item).sharing;
  const bool is_a_ranks_own = saved == Sharing::per_rank || live == Sharing::per_rank;
  if (is_a_ranks_own && manifest.world_size != rank_info.size) return std::nullopt;
  return owner_of(saved, rank_info);
}

Resharding resharding_of(const Entry& entry, const std::string& item, const RankInfo& rank_info) {
  auto text = cat(item, ' ', entry.step(), ' ', rank_info.rank, ' ', rank_info.size);
  const auto& first = entry.manifest.items.at(item).parts.at(0);
  for (const auto& file : {first.tensors, first.value}) {
    if (!file.empty()) text += entry.checksums.at(file);
  }
  constexpr int hex = 16;
  return {.saved_ranks = entry.manifest.world_size,
          .seed = std::stoull(sha256(text).substr(0, 2 * sizeof(std::uint64_t)), nullptr, hex)};
}

}  // namespace stepkeep
