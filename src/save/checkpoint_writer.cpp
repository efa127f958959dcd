#include "save/checkpoint_writer.hpp"

#include <algorithm>

#include "base/parallel.hpp"
#include "base/text.hpp"
#include "io/spare_memory.hpp"

namespace stepkeep {
namespace {

/// Enough to keep the disk busy, for a save that takes no snapshot.
constexpr std::size_t streaming_budget = std::size_t{64} << 20U;

std::size_t staging_budget(const Settings& settings, std::size_t wanted, std::size_t held,
                           const HostShare& share) {
  if (settings.mode == Mode::sync) wanted = std::min(wanted, streaming_budget);
  if (settings.max_staging_bytes) {
    return std::min(wanted, static_cast<std::size_t>(*settings.max_staging_bytes));
  }
  if (wanted <= std::max(held, streaming_budget)) return wanted;
  // Training keeps at least half of the memory that it has not used yet.
  return std::clamp<std::size_t>((spare_memory() / share.of_memory + held) / 2, streaming_budget,
                                 wanted);
}

Pipeline make_pipeline(std::vector<FilePlan> files, const Settings& settings, StagingBuffer& buffer,
                       const HostShare& share, bool digest_chunks) {
  const auto budget =
      staging_budget(settings, ChunkMap::full_budget(files), buffer.capacity(), share);
  return {std::move(files),
          buffer,
          {.threads = thread_count(settings.threads, share),
           .budget = budget,
           .check_health = settings.on_nan != OnNan::ignore,
           .digest_chunks = digest_chunks}};
}

}  // namespace

std::size_t lanes_of(const Settings& settings, const HostShare& share) {
  return ChunkMap::lanes_for(thread_count(settings.threads, share));
}

CheckpointPlan plan_for(std::vector<CapturedItem> items, const Settings& settings,
                        std::size_t lanes, const RankInfo& rank_info) {
  return plan_files(
      std::move(items),
      {.max_shard_bytes = static_cast<std::uint64_t>(settings.max_shard_bytes),
       .lanes = lanes,
       .rank = static_cast<std::size_t>(rank_info.rank),
       .writers = static_cast<std::size_t>(settings.spread_writes ? rank_info.size : 1)});
}

std::size_t snapshot_budget(const Settings& settings, const HostShare& share) {
  return staging_budget(settings, std::numeric_limits<std::size_t>::max(), 0, share);
}

StagingNeed staging_need(const std::vector<FilePlan>& files, const Settings& settings,
                         const HostShare& share) {
  StagingNeed need{.bytes = staging_budget(settings, ChunkMap::full_budget(files), 0, share)};
  for (const auto& file : files) {
    const auto tensor = std::ranges::find_if(file.tensors, is_on_accelerator);
    if (tensor != file.tensors.end()) need.device = tensor->device.index;
  }
  return need;
}

CheckpointWriter::CheckpointWriter(CheckpointPlan plan, const Settings& settings,
                                   StagingBuffer& buffer, const HostShare& share)
    : written_{.items = std::move(plan.items), .outlines = std::move(plan.outlines)},
      pipeline_(make_pipeline(std::move(plan.files), settings, buffer, share, plan.digest_chunks)) {
}

Contribution CheckpointWriter::write(Disk disk, const Path& staged) {
  auto written = std::move(written_);
  for (const auto& file : pipeline_.write(disk, staged)) {
    written.files.emplace(file.name, file.bytes);
    written.checksums.emplace(file.name, file.sha256);
    if (written.unhealthy.empty()) written.unhealthy = printable(file.unhealthy);
  }
  return written;
}

}  // namespace stepkeep
