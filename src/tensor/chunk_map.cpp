#include "tensor/chunk_map.hpp"

#include <numeric>

namespace stepkeep {
namespace {

/// Chunks start on these boundaries, in memory and in files, as direct I/O demands.
constexpr std::size_t page = 4096;
constexpr std::size_t largest_chunk = std::size_t{8} << 20U;

std::uint64_t whole_pages(std::uint64_t bytes) { return (bytes + page - 1) / page * page; }

/// The largest file goes to the lane with the least to do, and so on.
void assign_lanes(ChunkMap& map, std::size_t count) {
  std::vector<std::size_t> files(map.files.size());
  std::iota(files.begin(), files.end(), 0);
  const auto bytes_of = [&](std::size_t file) { return map.files[file].starts.back(); };
  std::ranges::stable_sort(files, std::greater{}, bytes_of);
  map.lanes.resize(count);
  std::vector<std::uint64_t> loads(count);
  for (const auto file : files) {
    const auto lane = static_cast<std::size_t>(std::ranges::min_element(loads) - loads.begin());
    map.lanes[lane].push_back(file);
    loads[lane] += bytes_of(file);
  }
}

/// Lanes take turns, so the oldest chunk in the ring is always one that its lane can write next.
void cut_chunks(ChunkMap& map, std::size_t most_bytes) {
  using Turn = std::pair<std::size_t, ChunkMap::Chunk>;
  std::vector<Turn> turns;
  for (const auto& lane : map.lanes) {
    std::size_t turn = 0;
    for (const auto file : lane) {
      const auto end = map.files[file].starts.back();
      for (std::uint64_t begin = 0; begin < end; begin += most_bytes) {
        const auto size = std::min<std::uint64_t>(most_bytes, end - begin);
        turns.emplace_back(turn++, ChunkMap::Chunk{.file = file, .begin = begin, .size = size});
      }
    }
  }
  std::ranges::stable_sort(turns, {}, &Turn::first);
  std::uint64_t place = 0;
  for (auto& [turn, chunk] : turns) {
    const auto left_in_lap = map.ring_bytes - place % map.ring_bytes;
    chunk.place = chunk.size <= left_in_lap ? place : place + left_in_lap;
    place = chunk.place + whole_pages(chunk.size);
    map.files[chunk.file].chunks.push_back(map.chunks.size());
    map.chunks.push_back(chunk);
  }
}

}  // namespace

std::size_t ChunkMap::lanes_for(std::size_t threads) {
  // Twice the threads, so that while one lane waits for the disk another has the core.
  return std::min<std::size_t>(2 * threads, std::max<std::size_t>(threads, 16));
}

std::size_t ChunkMap::full_budget(const std::vector<FilePlan>& plans) {
  std::size_t bytes = 0;
  for (const auto& plan : plans) bytes += whole_pages(plan.bytes());
  return bytes;
}

ChunkMap::ChunkMap(std::vector<FilePlan> plans, std::size_t threads, std::size_t budget)
    : ring_bytes(std::min(full_budget(plans), budget / page * page)),
      holds_everything(ring_bytes == full_budget(plans)) {
  for (auto& plan : plans) {
    std::vector<std::uint64_t> starts{plan.head.size()};
    for (const auto& tensor : plan.tensors) starts.push_back(starts.back() + tensor.bytes());
    files.push_back({.plan = std::move(plan), .starts = std::move(starts)});
  }
  if (files.empty()) return;
  assign_lanes(*this, std::min(files.size(), files_at_once(threads)));
  const auto share = ring_bytes / (2 * lanes.size()) / page * page;
  cut_chunks(*this, holds_everything ? largest_chunk : std::clamp(share, page, largest_chunk));
}

}  // namespace stepkeep
