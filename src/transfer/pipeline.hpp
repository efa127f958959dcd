#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "format/layout.hpp"
#include "store/disk.hpp"
#include "transfer/staging_buffer.hpp"

namespace stepkeep {

/// Carries live tensors to files through a ring of memory.
///
/// The files are cut into chunks. `snapshot` fills the chunks in order, while `write`, on another
/// thread, writes and hashes them, several files at a time. If the ring holds everything,
/// `snapshot` returns as soon as it has copied; if not, it waits for room.
class Pipeline {
 public:
  struct Options {
    std::size_t threads = 1;
    std::size_t budget = 0;  ///< The most memory to use.
    bool check_health = false;
  };

  struct Written {
    std::string name;
    std::uint64_t bytes = 0;
    std::string sha256;
    std::string unhealthy;  ///< What is wrong with its first unhealthy tensor, if any.
  };

  /// How many files are written at once.
  static std::size_t lanes_for(std::size_t threads);
  /// The budget at which `snapshot` never waits.
  static std::size_t full_budget(const std::vector<FilePlan>& files);

  Pipeline(std::vector<FilePlan> files, StagingBuffer& buffer, Options options);

  /// Once this returns, the tensors are not touched again. Its failures are thrown by `write`.
  void snapshot() noexcept;
  /// Returns when the files' contents are durable in `folder`.
  std::vector<Written> write(Disk disk, const Path& folder);
  /// Makes both calls end early, and `write` throw `failure`.
  void abort(std::exception_ptr failure) noexcept;

 private:
  struct Chunk {
    std::size_t file = 0;
    std::uint64_t begin = 0;  ///< In the file.
    std::size_t size = 0;
    std::uint64_t place = 0;  ///< In the ring, counting on through each lap.
    bool filled = false;
    bool released = false;
  };
  struct Output {
    FilePlan plan;
    std::vector<std::uint64_t> starts;  ///< Of each tensor in the file, and then the file's end.
    std::vector<std::size_t> chunks;
  };

  void assign_lanes(std::size_t count);
  void cut_chunks(std::size_t chunk_bytes, std::size_t ring_bytes);
  [[nodiscard]] std::span<std::byte> memory_of(const Chunk& chunk) const;
  template <class Visit>
  void for_each_piece(const Chunk& chunk, const Visit& visit) const;
  template <class Ready>
  void wait_until(std::condition_variable& changed, const Ready& ready);
  template <class Work>
  void aborting_on_failure(const Work& work) noexcept;

  void fill(Chunk& chunk);
  Written write_file(const Output& output, Disk disk, const Path& folder);
  [[nodiscard]] std::string find_unhealthy(const Chunk& chunk) const;
  void release(Chunk& chunk);

  Options options_;
  std::vector<Output> outputs_;
  std::vector<std::vector<std::size_t>> lanes_;  ///< The files that each writing thread takes.
  std::vector<Chunk> chunks_;                    ///< In the order of filling.
  std::span<std::byte> ring_;

  std::mutex mutex_;
  std::condition_variable chunk_filled_;
  std::condition_variable room_made_;
  std::size_t oldest_held_ = 0;
  std::exception_ptr failure_;
  /// While the caller is stalled by a copy that waits for nothing, hashing leaves it the cores.
  std::atomic<bool> hashing_deferred_ = false;
};

}  // namespace stepkeep
