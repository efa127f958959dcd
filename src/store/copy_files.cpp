#include "store/copy_files.hpp"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>

#include "base/parallel.hpp"
#include "format/names.hpp"
#include "tensor/staging_buffer.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t workers = 8;
constexpr std::uint64_t usual_part_bytes = 16 << 20;

struct Range {
  std::size_t file = 0;
  std::size_t index = 0;
  std::size_t count = 0;  ///< Of its file's parts.
  std::uint64_t offset = 0;
  std::size_t bytes = 0;
};

/// Files take turns, a few at a time, so that several can be hashed at once and few are open.
std::vector<Range> cut_parts(const std::vector<FileToCopy>& files) {
  std::vector<Range> parts;
  for (std::size_t file = 0; file < files.size(); ++file) {
    const auto bytes = files[file].bytes;
    const auto size = (bytes / (usual_part_bytes * Bucket::most_parts) + 1) * usual_part_bytes;
    const auto count = std::max<std::uint64_t>((bytes + size - 1) / size, 1);
    for (std::size_t index = 0; index < count; ++index) {
      parts.push_back({file, index, count, index * size, std::min(size, bytes - index * size)});
    }
  }
  std::ranges::stable_sort(
      parts, {}, [](const Range& part) { return std::pair(part.file / workers, part.index); });
  return parts;
}

/// One file on its way. Its parts are read in any order, and wait their turn to be hashed.
class FileCopy {
 public:
  FileCopy(Path from, std::string sha256, std::unique_ptr<IncomingFile> target)
      : from_(std::move(from)), sha256_(std::move(sha256)), target_(std::move(target)) {}

  void copy(Tier& source, const Range& range, std::uint64_t file_bytes,
            std::span<std::byte> memory) {
    const FilePart part{range.index, range.count, file_bytes, memory};
    try {
      read(source, range.offset, memory);
      if (!await_turn(range.index)) return;
      hash_.update(memory);
      if (range.index + 1 == range.count) require_digest(from_, hash_.finish(), sha256_);
      target_->write_in_order(part);
      end_turn(true);
    } catch (...) {
      end_turn(false);
      throw;
    }
    target_->write_in_parallel(part);
  }

 private:
  void read(Tier& source, std::uint64_t offset, std::span<std::byte> memory) const try {
    source.read_part(from_, offset, memory);
  } catch (const Error& error) {
    if (!is_absent(error)) throw;
    fail(ErrorCode::file_list_mismatch, from_, " is missing");
  }

  /// Returns false if another part has failed.
  bool await_turn(std::size_t index) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return failed_ || next_ == index; });
    return !failed_;
  }

  void end_turn(bool succeeded) {
    const std::scoped_lock guard(mutex_);
    failed_ |= !succeeded;
    ++next_;
    changed_.notify_all();
  }

  Path from_;
  std::string sha256_;
  std::unique_ptr<IncomingFile> target_;
  Sha256 hash_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t next_ = 0;
  bool failed_ = false;
};

}  // namespace

std::vector<FileToCopy> files_to_copy(const Entry& entry) {
  std::vector<FileToCopy> files;
  for (const auto& [name, digest] : entry.checksums) {
    files.push_back({name,
                     name == names::manifest ? entry.manifest_bytes : entry.manifest.files.at(name),
                     digest});
  }
  std::ranges::stable_sort(files, std::greater{}, &FileToCopy::bytes);
  return files;
}

void copy_files(const std::vector<FileToCopy>& files, Tier& source, const Path& from, Tier& target,
                const Path& to) {
  std::deque<FileCopy> copies;
  for (const auto& file : files)
    copies.emplace_back(from / file.name, file.sha256, target.receive(to / file.name));
  const auto parts = cut_parts(files);
  std::atomic<std::size_t> next = 0;
  parallel_for(std::min(workers, parts.size()), workers, [&](std::size_t) {
    StagingBuffer buffer;
    const auto memory = buffer.reserve(std::ranges::max(parts, {}, &Range::bytes).bytes);
    try {
      for (auto index = next++; index < parts.size(); index = next++) {
        const auto& part = parts[index];
        copies[part.file].copy(source, part, files[part.file].bytes, memory.first(part.bytes));
      }
    } catch (...) {
      next = parts.size();
      throw;
    }
  });
}

}  // namespace stepkeep
