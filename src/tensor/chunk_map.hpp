#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "format/layout.hpp"

namespace stepkeep {

/// How files are cut into chunks, which thread writes each file, and where in a ring of memory each
/// chunk waits for that.
struct ChunkMap {
  struct Chunk {
    std::size_t file = 0;
    std::uint64_t begin = 0;  ///< In the file.
    std::size_t size = 0;
    std::uint64_t place = 0;  ///< In the ring, counting on through each lap.
  };
  struct File {
    FilePlan plan;
    std::vector<std::uint64_t> starts;  ///< Each tensor's offset, and then the file's end.
    std::vector<std::size_t> chunks{};
  };

  /// How many files it takes to keep the threads and the disk busy.
  static std::size_t lanes_for(std::size_t threads);
  /// More, because each item's share of shards is rounded up, and none should be left for last.
  static std::size_t files_at_once(std::size_t threads) { return 2 * lanes_for(threads); }
  /// The budget at which the ring holds every chunk at once.
  static std::size_t full_budget(const std::vector<FilePlan>& plans);

  ChunkMap(std::vector<FilePlan> plans, std::size_t threads, std::size_t budget);

  /// Calls `visit(tensor, offset in the tensor, offset in the chunk, bytes)` for each tensor that
  /// has bytes in the chunk.
  template <class Visit>
  void for_each_piece(const Chunk& chunk, const Visit& visit) const {
    const auto& tensors = files[chunk.file].plan.tensors;
    const auto& starts = files[chunk.file].starts;
    const auto end = chunk.begin + chunk.size;
    const auto after = std::ranges::upper_bound(starts, chunk.begin) - starts.begin();
    for (auto i = static_cast<std::size_t>(std::max<std::ptrdiff_t>(after - 1, 0));
         i < tensors.size() && starts[i] < end; ++i) {
      const auto from = std::max(starts[i], chunk.begin);
      const auto bytes = std::min(starts[i + 1], end) - from;
      if (bytes > 0) visit(tensors[i], from - starts[i], from - chunk.begin, bytes);
    }
  }

  std::vector<File> files;
  std::vector<std::vector<std::size_t>> lanes;  ///< The files that each writing thread takes.
  std::vector<Chunk> chunks;                    ///< In the order of filling.
  std::size_t ring_bytes = 0;
  bool holds_everything = false;
};

}  // namespace stepkeep
