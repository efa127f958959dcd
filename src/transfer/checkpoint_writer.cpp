#include "transfer/checkpoint_writer.hpp"

#include <algorithm>

#include "fail.hpp"
#include "format/names.hpp"
#include "transfer/hash_file.hpp"
#include "transfer/parallel.hpp"
#include "transfer/spare_memory.hpp"

namespace stepkeep {
namespace {

/// Enough to keep the disk busy, for a save that takes no snapshot.
constexpr std::size_t streaming_budget = std::size_t{64} << 20U;

std::size_t staging_budget(const Settings& settings, std::size_t wanted, std::size_t held) {
  if (settings.mode == Mode::sync) wanted = std::min(wanted, streaming_budget);
  if (settings.max_staging_bytes) {
    return std::min(wanted, static_cast<std::size_t>(*settings.max_staging_bytes));
  }
  if (wanted <= std::max(held, streaming_budget)) return wanted;
  // Training keeps at least half of the memory that it has not used yet.
  return std::clamp<std::size_t>((spare_memory() + held) / 2, streaming_budget, wanted);
}

CheckpointPlan plan_for(std::vector<CapturedItem> items, const Settings& settings) {
  return plan_files(std::move(items), settings.max_shard_bytes,
                    ChunkMap::lanes_for(thread_count(settings.threads)));
}

Pipeline make_pipeline(std::vector<FilePlan> files, const Settings& settings,
                       StagingBuffer& buffer) {
  const auto budget = staging_budget(settings, ChunkMap::full_budget(files), buffer.capacity());
  return {std::move(files),
          buffer,
          {.threads = thread_count(settings.threads),
           .budget = budget,
           .check_health = settings.on_nan != OnNan::ignore}};
}

}  // namespace

StagingNeed staging_need(std::vector<CapturedItem> items, const Settings& settings) {
  const auto files = plan_for(std::move(items), settings).files;
  StagingNeed need{.bytes = staging_budget(settings, ChunkMap::full_budget(files), 0)};
  for (const auto& file : files) {
    const auto tensor = std::ranges::find_if(file.tensors, is_on_accelerator);
    if (tensor != file.tensors.end()) need.device = tensor->device.index;
  }
  return need;
}

CheckpointWriter::CheckpointWriter(std::vector<CapturedItem> items, Manifest manifest,
                                   const Settings& settings, StagingBuffer& buffer)
    : CheckpointWriter(plan_for(std::move(items), settings), std::move(manifest), settings,
                       buffer) {}

CheckpointWriter::CheckpointWriter(CheckpointPlan plan, Manifest manifest, const Settings& settings,
                                   StagingBuffer& buffer)
    : manifest_(std::move(manifest)),
      on_nan_(settings.on_nan),
      threads_(thread_count(settings.threads)),
      pipeline_(make_pipeline(std::move(plan.files), settings, buffer)) {
  manifest_.items = std::move(plan.items);
}

Entry CheckpointWriter::write(Disk disk, const Path& staged, const Path& destination) {
  // First of all, because `snapshot` may be waiting for it.
  const auto written = pipeline_.write(disk, staged);
  Entry entry{.path = destination, .name = manifest_.folder, .manifest = std::move(manifest_)};
  auto& manifest = entry.manifest;
  for (const auto& file : written) {
    manifest.files.emplace(file.name, file.bytes);
    entry.checksums.emplace(file.name, file.sha256);
    if (manifest.unhealthy.empty()) manifest.unhealthy = printable(file.unhealthy);
  }
  if (on_nan_ == OnNan::refuse && !manifest.unhealthy.empty()) {
    fail(ErrorCode::unhealthy, destination, " was not saved, as on_nan=refuse asks: there is ",
         manifest.unhealthy);
  }
  adopt_files(disk, staged, entry);

  const auto text = encode_manifest(manifest);
  disk.write_file(staged / names::manifest, text);
  entry.checksums.emplace(names::manifest, sha256(text));
  return entry;
}

void CheckpointWriter::adopt_files(Disk disk, const Path& staged, Entry& entry) const {
  auto tree = disk.walk(staged, Links::keep);
  std::erase_if(tree.files, [&](const std::string& file) {
    return entry.checksums.contains(file) || file == names::unfinished;
  });
  std::mutex mutex;
  parallel_for(tree.files.size(), threads_, [&](std::size_t index) {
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

}  // namespace stepkeep
