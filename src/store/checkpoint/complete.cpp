#include "store/checkpoint/complete.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "format/names.hpp"
#include "store/checkpoint/hash_file.hpp"
#include "tensor/slice_index.hpp"

namespace stepkeep {

void Draft::add_file(const std::string& name, FileRecord record) {
  if (name == names::checksums || name == names::sha256_sums) {
    fail(ErrorCode::invalid_use, "a writer has made the file ", name,
         ", but stepkeep uses that name itself");
  }
  if (name != names::manifest) entry.manifest.files.emplace(name, record.bytes);
  entry.checksums.emplace(name, std::move(record.xxh128));
  if (has_sha256_sums()) sha256_sums_.emplace(name, std::move(record.sha256));
}

void Draft::write_file(const std::string& name, std::string_view text) {
  disk_.write_file(staged_ / name, text);
  add_file(name, record_text(text, has_sha256_sums()));
}

void Draft::add(Contribution share) {
  auto& manifest = entry.manifest;
  for (auto& [name, record] : share.items) {
    const auto [place, is_first] = manifest.items.emplace(name, record);
    if (is_first) continue;
    std::ranges::move(record.parts, std::back_inserter(place->second.parts));
    place->second.sliced |= record.sliced;
    place->second.weights |= record.weights;
    place->second.optimizer |= record.optimizer;
    place->second.trainable_only |= record.trainable_only;
    place->second.frozen_weights.merge(record.frozen_weights);
    place->second.nan_at_start.merge(record.nan_at_start);
  }
  // The replica that has saved the item is a lower rank, whose record is there already.
  for (auto& [name, variant] : share.variants)
    manifest.items.at(name).variants.push_back(std::move(variant));
  for (auto& [name, record] : share.files) add_file(name, std::move(record));
  if (manifest.unhealthy.empty()) manifest.unhealthy = share.unhealthy;
}

void Draft::adopt_files(std::size_t threads) {
  auto tree = disk_.walk(staged_, Links::keep);
  auto unseen = entry.checksums;
  std::erase_if(tree.files, [&](const std::string& file) {
    return unseen.erase(file) > 0 || file == names::unfinished;
  });
  for (const auto& [file, digest] : unseen) {
    if (disk_.appears(staged_ / file)) continue;  // A host's cached listing may be out of date.
    fail(ErrorCode::ranks_disagree, staged_ / file, " was written, but rank 0 does not see it. ",
         "Every rank's dir must be the same folder, on a shared file system",
         disk_.advice_on_lag(staged_));
  }
  std::mutex mutex;
  parallel_for(tree.files.size(), threads, [&](std::size_t index) {
    const auto& name = tree.files[index];
    const auto file = disk_.open(staged_ / name);
    auto record = record_file(file, has_sha256_sums());
    file.sync();
    const std::scoped_lock guard(mutex);
    add_file(name, std::move(record));
  });
  for (const auto& folder : tree.folders) disk_.sync_folder(staged_ / folder);
}

void Draft::add(std::vector<Contribution> contributions, SliceIndexes& indexes) try {
  std::map<std::string, std::vector<Json>> outlines;  // By item and part.
  for (auto& contribution : contributions) {
    for (const auto& [name, record] : contribution.items)
      outlines[name].push_back(std::move(contribution.outlines[name]));
    add(std::move(contribution));
  }
  std::erase_if(entry.manifest.items, [](const auto& item) {
    const auto is_empty = [](const ItemPart& part) {
      return part.tensors.empty() && part.value.empty();
    };
    return item.second.is_optional && item.second.variants.empty() &&
           std::ranges::all_of(item.second.parts, is_empty);
  });
  for (const auto& [name, of_parts] : outlines) {
    if (!entry.manifest.items.contains(name) || std::ranges::all_of(of_parts, &Json::is_null))
      continue;
    indexes[name] = make_slice_index(entry.manifest.items.at(name), of_parts, item_label(name));
  }
} catch (const Error& error) {
  if (error.code() != ErrorCode::malformed) throw;
  fail(ErrorCode::invalid_use, "step ", entry.step(), " was not saved: ", error.what());
}

Entry Draft::complete(const SliceIndexes& indexes) && {
  if (settings_.on_nan == OnNan::refuse && !entry.manifest.unhealthy.empty()) {
    fail(ErrorCode::unhealthy, entry.path, " was not saved, as on_nan=refuse asks: there is ",
         entry.manifest.unhealthy);
  }
  for (const auto& [item, index] : indexes) {
    if (index.empty()) continue;
    const auto& name = entry.manifest.items.at(item).slice_index = names::slice_index_file(item);
    write_file(name, index);
  }

  const auto manifest = encode_manifest(entry.manifest);
  write_file(std::string(names::manifest), manifest);
  entry.manifest_bytes = manifest.size();
  if (has_sha256_sums()) {
    const auto sums = encode_checksums(sha256_sums_);
    disk_.write_file(staged_ / names::sha256_sums, sums);
    entry.checksums.emplace(names::sha256_sums, digest_text(Hash::xxh128, sums));
  }
  return std::move(entry);
}

}  // namespace stepkeep
