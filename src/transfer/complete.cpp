#include "transfer/complete.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "format/names.hpp"
#include "transfer/checkpoint_reader.hpp"
#include "transfer/hash_file.hpp"

namespace stepkeep {
namespace {

void add(Entry& entry, Contribution share) {
  auto& manifest = entry.manifest;
  for (auto& [name, record] : share.items) {
    const auto [place, is_first] = manifest.items.emplace(name, record);
    if (is_first) continue;
    std::ranges::move(record.parts, std::back_inserter(place->second.parts));
    place->second.sliced |= record.sliced;
    place->second.weights |= record.weights;
    place->second.trainable_only |= record.trainable_only;
    place->second.frozen_weights.merge(record.frozen_weights);
  }
  manifest.files.merge(share.files);
  entry.checksums.merge(share.checksums);
  if (manifest.unhealthy.empty()) manifest.unhealthy = share.unhealthy;
}

/// Reads the headers as a restore will, so that no checkpoint with a hole is published.
void require_whole_tensors(Disk disk, const Path& staged, Entry entry) try {
  entry.path = staged;
  CheckpointReader reader(disk, entry);
  for (const auto& [name, record] : entry.manifest.items) {
    if (!record.sliced) continue;
    for (const auto owner : record.owners()) reader.item(name, owner);
  }
} catch (const Error& error) {
  if (error.code() != ErrorCode::malformed) throw;
  fail(ErrorCode::invalid_use, "step ", entry.step(), " was not saved: ", error.what());
}

void adopt_files(Disk disk, const Path& staged, Entry& entry, std::size_t threads) {
  auto tree = disk.walk(staged, Links::keep);
  auto unseen = entry.checksums;
  std::erase_if(tree.files, [&](const std::string& file) {
    return unseen.erase(file) > 0 || file == names::unfinished;
  });
  for (const auto& [file, digest] : unseen) {
    if (disk.exists(staged / file)) continue;  // A host's cached listing may be out of date.
    fail(ErrorCode::ranks_disagree, staged / file, " was written, but rank 0 does not see it. ",
         "Every rank's dir must be the same folder, on a shared file system");
  }
  std::mutex mutex;
  parallel_for(tree.files.size(), threads, [&](std::size_t index) {
    const auto& name = tree.files[index];
    const auto file = disk.open(staged / name);
    const auto digest = hash_file(file);
    file.sync();
    const std::scoped_lock guard(mutex);
    entry.manifest.files.emplace(name, file.size());
    entry.checksums.emplace(name, digest);
  });
  for (const auto& folder : tree.folders) disk.sync_folder(staged / folder);
}

}  // namespace

Entry complete_checkpoint(Disk disk, const Path& staged, Entry entry,
                          std::vector<Contribution> contributions, const Settings& settings) {
  for (auto& contribution : contributions) add(entry, std::move(contribution));
  if (settings.on_nan == OnNan::refuse && !entry.manifest.unhealthy.empty()) {
    fail(ErrorCode::unhealthy, entry.path, " was not saved, as on_nan=refuse asks: there is ",
         entry.manifest.unhealthy);
  }
  require_whole_tensors(disk, staged, entry);
  adopt_files(disk, staged, entry, thread_count(settings.threads));

  const auto text = encode_manifest(entry.manifest);
  disk.write_file(staged / names::manifest, text);
  entry.checksums.emplace(names::manifest, sha256(text));
  return entry;
}

}  // namespace stepkeep
