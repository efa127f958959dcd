#include "save/checkpoint_writer.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "io/host_limits.hpp"
#include "store/checkpoint/shared_file.hpp"
#include "tensor/staging_budget.hpp"

namespace stepkeep {
namespace {

Pipeline make_pipeline(std::vector<FilePlan> files, const Settings& settings, StagingBuffer& buffer,
                       const HostShare& share, bool digest_chunks) {
  const auto budget =
      staging_budget(settings, share, ChunkMap::full_budget(files), buffer.capacity());
  return {std::move(files),
          buffer,
          {.threads = thread_count(settings.threads, share),
           .budget = budget,
           .check_health = settings.on_nan != OnNan::ignore,
           .digest_chunks = digest_chunks,
           .with_sha256 = settings.verify == Verify::sha256}};
}

}  // namespace

std::size_t lanes_of(const Settings& settings, const HostShare& share) {
  return ChunkMap::lanes_for(thread_count(settings.threads, share));
}

FileLayout layout_for(const Settings& settings, std::size_t lanes, const RankInfo& rank_info) {
  return {.max_shard_bytes = static_cast<std::uint64_t>(settings.max_shard_bytes),
          .lanes = lanes,
          .rank = static_cast<std::size_t>(rank_info.rank),
          .writers = static_cast<std::size_t>(settings.spread_writes ? rank_info.size : 1)};
}

CheckpointPlan plan_for(std::vector<CapturedItem> items, const Settings& settings,
                        std::size_t lanes, const RankInfo& rank_info) {
  return plan_files(std::move(items), layout_for(settings, lanes, rank_info));
}

StagingNeed staging_need(const std::vector<FilePlan>& files, const Settings& settings,
                         const HostShare& share) {
  StagingNeed need{.bytes = staging_budget(settings, share, ChunkMap::full_budget(files))};
  for (const auto& file : files) {
    const auto tensor = std::ranges::find_if(file.tensors, is_on_accelerator);
    if (tensor != file.tensors.end()) need.device = tensor->device.index;
  }
  return need;
}

CheckpointWriter::CheckpointWriter(CheckpointPlan plan, const Settings& settings,
                                   StagingBuffer& buffer, const HostShare& share)
    : written_{.items = std::move(plan.items),
               .outlines = std::move(plan.outlines),
               .variants = std::move(plan.variants)},
      pipeline_(make_pipeline(std::move(plan.files), settings, buffer, share, plan.digest_chunks)) {
}

Contribution CheckpointWriter::write(Disk disk, const Path& staged, const Originals& originals) {
  auto written = std::move(written_);
  std::mutex mutex;
  const auto create = [&](const FilePlan& file, std::uint64_t bytes) {
    const auto original =
        file.is_unchanged ? find_original(disk, staged.parent_path(), originals, file.name, bytes)
                          : Path();
    if (original.empty()) return disk.create(staged / file.name, bytes);
    return create_like(disk, original, staged / file.name, bytes, [&, original] {
      const std::scoped_lock guard(mutex);
      written.unshared.emplace(original.filename(), original.parent_path().filename());
    });
  };
  for (const auto& file : pipeline_.write(create)) {
    written.files.emplace(file.name, file.record);
    if (written.unhealthy.empty()) written.unhealthy = printable(file.unhealthy);
  }
  return written;
}

}  // namespace stepkeep
