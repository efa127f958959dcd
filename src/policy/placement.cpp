#include "policy/placement.hpp"

#include <algorithm>
#include <map>

#include "base/fail.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

class Planner {
 public:
  Planner(const Entry& entry, std::size_t ranks) : entry_(entry), all_(ranks) {}

  /// Returns the file's size.
  std::uint64_t add(int from, int to, const std::string& name) {
    const Transfer transfer{from, to, name, entry_.bytes_of(name)};
    all_.at(from).push_back(transfer);
    all_.at(to).push_back(transfer);
    return transfer.bytes;
  }
  Transfers take() && { return std::move(all_); }

 private:
  const Entry& entry_;
  Transfers all_;
};

}  // namespace

Nodes::Nodes(const std::vector<int>& leaders) {
  std::map<int, std::size_t> numbers;
  for (const auto leader : leaders) {
    const auto node = numbers.emplace(leader, numbers.size()).first->second;
    ranks_.resize(numbers.size());
    ranks_[node].push_back(static_cast<int>(node_of_.size()));
    node_of_.push_back(node);
  }
}

Transfers plan_copies(const Entry& entry, const std::vector<FileNames>& written, const Nodes& nodes,
                      std::size_t copies) {
  Planner planner(entry, written.size());
  for (std::size_t distance = 1; distance < std::min(copies, nodes.count()); ++distance) {
    for (std::size_t node = 0; node < nodes.count(); ++node) {
      const auto& neighbours = nodes.ranks_on((node + distance) % nodes.count());
      for (std::size_t place = 0; const auto rank : nodes.ranks_on(node)) {
        const auto neighbour = neighbours[place++ % neighbours.size()];
        for (const auto& name : written[rank]) planner.add(rank, neighbour, name);
      }
    }
  }
  return std::move(planner).take();
}

ManifestFiles manifest_files(const Entry& entry) {
  ManifestFiles files;
  for (const auto name : {names::manifest, list_file(entry.checksums)})
    files.emplace(name, entry.bytes_of(name));
  return files;
}

Transfers plan_manifests(const std::vector<ManifestFiles>& held, const Nodes& nodes,
                         std::size_t copies) {
  const auto holder = std::ranges::find_if(held, [](const auto& files) { return !files.empty(); });
  if (holder == held.end()) fail(ErrorCode::file_list_mismatch, "no node has its manifest");
  const auto from = static_cast<int>(holder - held.begin());
  Transfers all(held.size());
  for (std::size_t node = 0; node < copies; ++node) {
    const auto to = nodes.ranks_on(node)[0];
    if (!held[to].empty()) continue;
    for (const auto rank : {from, to}) {
      for (const auto& [name, bytes] : *holder) all[rank].push_back({from, to, name, bytes});
    }
  }
  return all;
}

Transfers plan_fetches(const Entry& entry, const std::vector<FileNames>& wanted,
                       const std::vector<FileNames>& held, const Nodes& nodes) {
  std::map<std::string, std::vector<int>> holders;
  std::vector<FileNames> on_node(nodes.count());
  for (std::size_t rank = 0; rank < held.size(); ++rank) {
    for (const auto& name : held[rank]) holders[name].push_back(static_cast<int>(rank));
    on_node[nodes.of(rank)].insert(held[rank].begin(), held[rank].end());
  }
  Planner planner(entry, held.size());
  std::vector<std::uint64_t> sent(held.size());
  for (std::size_t rank = 0; rank < wanted.size(); ++rank) {
    for (const auto& name : wanted[rank]) {
      if (!on_node[nodes.of(rank)].insert(name).second) continue;
      if (!holders.contains(name)) {
        if (names::without_digests_suffix(name) != name) continue;  // The file's digest will do.
        fail(ErrorCode::file_list_mismatch, "no node has a good copy of ", name);
      }
      const auto from =
          std::ranges::min(holders.at(name), {}, [&](int each) { return sent[each]; });
      sent[from] += planner.add(from, static_cast<int>(rank), name);
    }
  }
  return std::move(planner).take();
}

std::vector<FileNames> files_to_restore(const Entry& entry, const std::vector<FileNames>& also,
                                        const Nodes& nodes) {
  const auto& manifest = entry.manifest;
  const auto of_items = files_of_items(manifest);
  const bool is_same_count = std::cmp_equal(manifest.world_size, also.size());
  std::set<const ItemPart*> first_parts;  // Of the items that are joined: each has the value.
  for (const auto& [name, item] : manifest.items) {
    if (item.sharing != Sharing::per_rank) first_parts.insert(&item.parts.at(0));
  }
  std::vector<FileNames> wanted(also.size());
  std::map<const ItemPart*, FileNames> of_parts;
  FileNames for_all;
  const FileNames lists{std::string(names::manifest), std::string(list_file(entry.checksums))};
  if (!is_same_count) for_all = lists;
  if (entry.has_sha256_sums()) wanted[0].emplace(names::sha256_sums);
  for (const auto& [file, size] : manifest.files) {
    const auto* part = of_items.contains(file) ? of_items.at(file) : nullptr;
    if (part == nullptr || !is_same_count || first_parts.contains(part)) {
      for_all.insert(file);
    } else {
      wanted[part->rank % also.size()].insert(file);
      of_parts[part].insert(file);
    }
  }
  for (std::size_t rank = 0; rank < also.size(); ++rank) {
    for (const auto& file : also[rank]) {
      if (file == names::manifest) wanted[rank].insert(lists.begin(), lists.end());
      if (!of_items.contains(file)) continue;
      const auto& of_part = of_parts[of_items.at(file)];
      wanted[rank].insert(of_part.begin(), of_part.end());
    }
  }
  for (std::size_t node = 0; node < nodes.count(); ++node) {
    const auto& ranks = nodes.ranks_on(node);
    for (std::size_t next = 0; const auto& file : for_all)
      wanted[ranks[next++ % ranks.size()]].insert(file);
  }
  return wanted;
}

}  // namespace stepkeep
