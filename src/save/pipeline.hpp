#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "format/checksums.hpp"
#include "io/disk.hpp"
#include "tensor/chunk_map.hpp"
#include "tensor/device_copies.hpp"
#include "tensor/staging_buffer.hpp"

namespace stepkeep {

/// Carries live tensors to files through a ring of memory.
///
/// The trainer's thread takes the snapshot, which fills the chunks in order. Meanwhile `write`, on
/// another thread, writes and hashes them, several files at a time. If the ring cannot hold
/// everything, the snapshot waits for room. Its failures are thrown by `write`.
class Pipeline {
 public:
  struct Options {
    std::size_t threads = 1;
    std::size_t budget = 0;  ///< The most memory to use.
    bool check_health = false;
    bool digest_chunks = false;  ///< In tensor files that have more than one chunk.
    bool with_sha256 = false;
  };

  struct Written {
    std::string name;
    FileRecord record{};
    std::string unhealthy{};  ///< What is wrong with its first unhealthy tensor, if any.
  };

  /// Creates one of the files, which will have so many bytes.
  using Create = std::function<OutputFile(const FilePlan& file, std::uint64_t bytes)>;

  Pipeline(std::vector<FilePlan> files, StagingBuffer& buffer, Options options);

  /// Once this returns, the tensors are not touched again.
  void snapshot() noexcept;
  /// As `snapshot`, but leaves parameters and optimizer state to other threads where it can.
  /// `end_overlap` must follow, before those change.
  void begin_overlap() noexcept;
  void end_overlap() noexcept;
  /// Before `end_overlap`: the deferred tensors may have changed already.
  void call_off_overlap() noexcept;
  /// After `await_check`: whether the files may mix two steps, and must be thrown away.
  [[nodiscard]] bool is_called_off() const { return is_called_off_; }
  /// Whether `end_overlap` would not wait.
  [[nodiscard]] bool has_copied() const { return !copying_; }
  /// Makes the other calls end early, and `write` throw `failure`.
  void abort(std::exception_ptr failure) noexcept;

  /// Returns when the files' contents are durable. They count only once `await_check`
  /// has returned true.
  std::vector<Written> write(const Create& create);
  /// Whether the snapshot has ended or been checked, after waiting no longer than `patience`.
  /// Throws if it has failed.
  bool await_check(std::chrono::milliseconds patience);
  /// After `write`, on any thread: checks that no deferred tensor has changed, in place of
  /// `end_overlap`.
  void check_overlap() noexcept;

 private:
  enum class Pieces : std::uint8_t { all, urgent, deferred };

  struct Progress {
    bool filled = false;
    int users = 2;                    ///< Its file's writing and hashing threads.
    DeviceCopies::Marks arrival;      ///< The bytes from devices are there only after this.
    std::vector<DeviceBlock> blocks;  ///< The first user puts these into row-major order.
    std::mutex reordering;
  };

  [[nodiscard]] std::span<std::byte> memory_of(const ChunkMap::Chunk& chunk) const;
  template <class Ready>
  void wait_until(std::condition_variable& changed, const Ready& ready);
  template <class Work>
  void aborting_on_failure(const Work& work) noexcept;

  void fill_all(Pieces pieces) noexcept;
  void copy_beside_training() noexcept;
  /// Fills the next chunk's deferred pieces, on any thread, and returns its index.
  std::optional<std::size_t> fill_next();
  /// Returns when every chunk's deferred pieces are copied, or their copies queued.
  void fill_the_rest(std::size_t threads) noexcept;
  void end_copying() noexcept;
  void fill(std::size_t index, Pieces pieces);
  void copy_piece(const Tensor& tensor, std::size_t offset, std::span<std::byte> to,
                  Progress& chunk) const;
  void require_unchanged() const;
  void end_snapshot() noexcept;

  template <class Use>
  void consume(const ChunkMap::File& file, const Use& use);
  void write_file(const ChunkMap::File& output, const Create& create);
  /// Returns the file's record, and that of its chunk digests if it writes those.
  std::vector<Written> inspect(const ChunkMap::File& file, const Create& create);
  void release(std::size_t index);

  Options options_;
  ChunkMap map_;
  DeviceCopies devices_;
  std::span<std::byte> ring_;
  /// Some of the deferred tensors. Their samples show an update that neither a hook nor a version
  /// counter shows, such as a CUDA graph's replay.
  std::vector<const Tensor*> sampled_;
  std::vector<std::uint64_t> samples_;

  std::mutex mutex_;
  std::condition_variable filled_;
  std::condition_variable copied_;
  std::condition_variable room_made_;
  std::vector<Progress> progress_;  ///< By chunk.
  std::size_t oldest_held_ = 0;
  bool snapshot_ended_ = false;
  std::mutex check_mutex_;  ///< Held during `check_overlap`.
  std::atomic<bool> is_overlapping_ = false;
  std::atomic<bool> is_checked_ = false;
  std::atomic<bool> is_called_off_ = false;
  std::exception_ptr failure_;
  std::atomic<bool> copying_ = true;
  std::shared_mutex filling_;  ///< Shared by the calls of `fill_next`.
  std::atomic<std::size_t> next_to_fill_ = 0;
  std::jthread overlapping_copy_;
};

}  // namespace stepkeep
