#include "restore/excerpt.hpp"

#include <algorithm>

#include "format/names.hpp"

namespace stepkeep {

void list_file_of(const Entry& entry, const std::string& name, ListedFiles& files) {
  for (const auto& file : {name, names::digests_file(name)}) {
    if (const auto found = entry.checksums.find(file); found != entry.checksums.end())
      files.try_emplace(file, ListedFile{entry.bytes_of(file), found->second});
  }
}

void add_files(Entry& entry, const ListedFiles& files) {
  for (const auto& [name, file] : files) {
    entry.manifest.files.emplace(name, file.bytes);
    entry.checksums.emplace(name, file.digest);
  }
}

ExcerptMaker::ExcerptMaker(const Entry& entry, Checksums sha256_sums)
    : entry_(entry), sha256_sums_(std::move(sha256_sums)) {
  for (const auto& [file, part] : files_of_items(entry.manifest)) files_.emplace(part, file);
}

void ExcerptMaker::add_file(Excerpt& excerpt, const std::string& name) const {
  list_file_of(entry_, name, excerpt.files);
  if (sha256_sums_.contains(name)) excerpt.files.at(name).sha256 = sha256_sums_.at(name);
}

void ExcerptMaker::add_files_of(Excerpt& excerpt, const ItemPart* part) const {
  for (auto [file, end] = files_.equal_range(part); file != end; ++file)
    add_file(excerpt, file->second);
}

void ExcerptMaker::add_part(Excerpt& excerpt, const std::string& item, std::size_t number) const {
  const auto& part = entry_.manifest.items.at(item).parts.at(number);
  excerpt.parts[item].emplace_back(number, part);
  add_files_of(excerpt, &part);
}

Summary ExcerptMaker::summary() const {
  auto manifest = entry_.manifest;
  Summary summary{.version = manifest.version, .shed = manifest.shed};
  if (entry_.has_sha256_sums())
    summary.digest_of_sha256_sums = entry_.checksums.at(std::string(names::sha256_sums));
  add_files_of(summary.common, nullptr);
  manifest.files.clear();
  for (auto& [name, item] : manifest.items) {
    summary.part_counts[name] = item.parts.size();
    add_part(summary.common, name, 0);
    item.parts.assign(1, {});
    item.variants.clear();
    if (auto& all = item.frozen_weights; !all.empty()) all.erase(std::next(all.begin()), all.end());
    if (!item.slice_index.empty())
      manifest.files.emplace(item.slice_index, entry_.bytes_of(item.slice_index));
  }
  summary.manifest = encode_manifest(manifest);
  return summary;
}

std::vector<RankShare> ExcerptMaker::shares(const std::vector<int>& positions) const {
  std::vector<RankShare> shares;
  for (auto& files : files_to_verify(entry_.manifest, positions.size())) {
    auto& share = shares.emplace_back(RankShare{.to_verify = std::move(files)});
    for (const auto& file : share.to_verify) add_file(share.excerpt, file);
  }
  for (const auto& [name, item] : entry_.manifest.items) add_item(name, positions, shares);
  return shares;
}

void ExcerptMaker::add_item(const std::string& item, const std::vector<int>& positions,
                            std::vector<RankShare>& shares) const {
  struct Owner {
    std::size_t parts = 0;
    /// The first one, and the first with a value.
    std::set<std::size_t> leading;
    bool has_value = false;
  };
  const auto& record = entry_.manifest.items.at(item);
  std::map<std::int64_t, Owner> owners;
  std::vector<std::set<std::size_t>> numbers(shares.size());
  for (std::size_t number = 0; number < record.parts.size(); ++number) {
    const auto& part = record.parts[number];
    auto& owner = owners[part.owner];
    if (++owner.parts == 1 || (!owner.has_value && !part.value.empty()))
      owner.leading.insert(number);
    owner.has_value |= !part.value.empty();
    if (part.rank < std::ssize(shares)) numbers[part.rank].insert(number);
  }
  const auto size = static_cast<int>(shares.size());
  for (int rank = 0; rank < size; ++rank) {
    const auto own = owner_of(record.sharing, {rank, size, positions[rank]});
    // Another count of ranks may start from the first owner's state.
    const auto other = entry_.manifest.world_size == size ? own : record.parts[0].owner;
    for (const auto id : {own, other}) {
      const auto& owner = owners[id];
      numbers[rank].insert(owner.leading.begin(), owner.leading.end());
      if (owner.parts > 1) shares[rank].abridged.insert(item);
    }
    numbers[rank].erase(0);  // The summary has it.
    for (const auto number : numbers[rank]) add_part(shares[rank].excerpt, item, number);
  }
  for (const auto& variant : record.variants) {
    if (variant.rank >= size) continue;
    shares[variant.rank].excerpt.variants.emplace(item, variant);
    add_files_of(shares[variant.rank].excerpt, &variant);
  }
}

Excerpt ExcerptMaker::parts(const PartNumbers& wanted) const {
  Excerpt excerpt;
  for (const auto& [item, numbers] : wanted) {
    for (const auto number : numbers) add_part(excerpt, item, number);
  }
  return excerpt;
}

Entry entry_from(Entry entry, const Summary& summary, const Excerpt& excerpt) {
  auto& manifest = entry.manifest;
  manifest = parse_manifest(summary.manifest, (entry.path / names::manifest).native());
  manifest.version = summary.version;
  manifest.shed = summary.shed;
  if (!summary.digest_of_sha256_sums.empty())
    entry.checksums.emplace(names::sha256_sums, summary.digest_of_sha256_sums);
  for (auto& [name, item] : manifest.items) item.parts.clear();
  for (const auto* each : {&summary.common, &excerpt}) {
    add_files(entry, each->files);
    for (const auto& [item, parts] : each->parts) {
      for (const auto& [number, part] : parts) manifest.items.at(item).parts.push_back(part);
    }
    for (const auto& [item, variant] : each->variants)
      manifest.items.at(item).variants.push_back(variant);
  }
  return entry;
}

}  // namespace stepkeep
