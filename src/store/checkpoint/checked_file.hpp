#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "format/chunk_digests.hpp"
#include "store/checkpoint/hash_file.hpp"
#include "store/checkpoint/tensor_files.hpp"

namespace stepkeep {

/// A file whose chunks are verified when they are read. Where digests are absent or disagree, the
/// whole file's digest decides, and that pass gives new ones. Reads may run side by side, and
/// throw damage.
class CheckedFile final : public File {
 public:
  /// `recorded` are the whole file's digests. If it `is_steady`, each chunk is verified only once.
  CheckedFile(SharedFile file, std::optional<ChunkDigests> digests,
              std::vector<std::string> recorded, bool is_steady);

  [[nodiscard]] bool has_digests() { return digests() != nullptr; }
  /// Verifies a range of whole chunks now, or without digests the whole file.
  void verify(std::uint64_t begin, std::uint64_t end, const Progress& progress);

  std::size_t read(std::uint64_t offset, std::span<std::byte> out) override;
  std::size_t write(std::span<const std::byte> in) override;
  std::uint64_t size() override { return file_->size(); }
  void sync() override {}
  void close() override {}

 private:
  /// `out` is whole chunks, of which the file's last may be short.
  void read_chunks(std::uint64_t offset, std::span<std::byte> out, const Progress& progress);
  std::shared_ptr<const ChunkDigests> digests();
  std::shared_ptr<const ChunkDigests> verify_whole(const Progress& progress);

  SharedFile file_;
  std::vector<std::string> recorded_;
  bool is_steady_;
  std::vector<std::atomic<bool>> is_verified_;  ///< By chunk.

  std::mutex mutex_;
  std::shared_ptr<const ChunkDigests> digests_;
  bool is_whole_verified_ = false;
  std::optional<Error> mismatch_;
};

}  // namespace stepkeep
