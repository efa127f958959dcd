#include "store/copy_files.hpp"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <set>

#include "base/parallel.hpp"
#include "format/names.hpp"
#include "io/environment.hpp"
#include "store/checkpoint/shared_file.hpp"
#include "tensor/staging_buffer.hpp"

namespace stepkeep {
namespace {

constexpr std::uint64_t cached_part_bytes = 1 << 20;

struct Part {
  std::size_t file = 0;
  std::size_t index = 0;
  std::size_t count = 0;  ///< Of its file's parts.
  std::uint64_t offset = 0;
  std::size_t bytes = 0;
};

/// Files take turns, a few at a time, so that several can be hashed at once and few are open.
std::vector<Part> cut_parts(const std::vector<Copy>& copies, std::size_t files_at_once,
                            std::uint64_t usual_bytes) {
  std::vector<Part> parts;
  for (std::size_t file = 0; file < copies.size(); ++file) {
    const auto bytes = copies[file].bytes;
    const auto size = (bytes / (usual_bytes * Bucket::most_parts) + 1) * usual_bytes;
    const auto count = std::max<std::uint64_t>((bytes + size - 1) / size, 1);
    for (std::size_t index = 0; index < count; ++index) {
      parts.push_back({file, index, count, index * size, std::min(size, bytes - index * size)});
    }
  }
  std::ranges::stable_sort(parts, {}, [&](const Part& part) {
    return std::pair(part.file / files_at_once, part.index);
  });
  return parts;
}

/// The progress of one file, whose parts are read in any order and wait their turn to be written.
class PartsInOrder {
 public:
  void copy(const Copy& file, const Part& part, std::span<std::byte> memory) {
    std::function<void()> rest;
    try {
      file.read(part.offset, memory);
      if (!await_turn(part.index)) return;
      rest = file.write(part.offset, memory);
      end_turn(true);
    } catch (...) {
      end_turn(false);
      throw;
    }
    if (rest) rest();
    if (++written_ == part.count && file.finish) file.finish();
  }

 private:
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

  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t next_ = 0;
  bool failed_ = false;
  std::atomic<std::size_t> written_ = 0;
};

/// A checkpoint's file, which is hashed on its way.
struct HashedCopy {
  void read(std::uint64_t offset, std::span<std::byte> part) const try {
    source.open(from, file.bytes).read(offset, part);
  } catch (const Error& error) {
    if (!is_absent(error)) throw;
    fail(ErrorCode::file_list_mismatch, from, " is missing");
  }

  std::function<void()> write(std::uint64_t offset, std::span<const std::byte> part) {
    hash.update(part);
    if (progress) progress(part.size());
    if (offset + part.size() == file.bytes) require_digest(from, hash.finish(), file.digest);
    return opened().write_or_queue(part);
  }

  OutputFile& opened() { return output ? *output : output.emplace(create()); }

  [[nodiscard]] OutputFile create() const {
    return original.empty() ? target.create(to, file.bytes)
                            : create_like(target, original, to, file.bytes);
  }

  void finish() {
    opened().finish();
    output.reset();  // A shared file holds memory, and its original's descriptor.
  }

  FileToCopy file;
  Disk source;
  Path from;
  Disk target;
  Path to;
  Path original;
  Progress progress;
  Hasher hash{hash_of(file.digest)};
  std::optional<OutputFile> output{};
};

}  // namespace

void run_copies(const std::vector<Copy>& copies, std::size_t workers, std::uint64_t part_bytes) {
  const auto parts = cut_parts(copies, workers, part_bytes);
  std::vector<PartsInOrder> progress(copies.size());
  std::atomic<std::size_t> next = 0;
  parallel_for(std::min(workers, parts.size()), workers, [&](std::size_t) {
    const auto largest = std::ranges::max(parts, {}, &Part::bytes).bytes;
    StagingBuffer pages;  // Aligned, as a write past the page cache needs.
    std::vector<std::byte> small(largest <= cached_part_bytes ? largest : 0);
    const auto memory = small.size() == largest ? std::span(small) : pages.reserve(largest);
    try {
      for (auto index = next++; index < parts.size(); index = next++) {
        const auto& part = parts[index];
        progress[part.file].copy(copies[part.file], part, memory.first(part.bytes));
      }
    } catch (...) {
      next = parts.size();
      throw;
    }
  });
}

OutputFile copy_file(Disk disk, const Path& from, const Path& to) {
  const auto input = disk.open(from);
  auto output = disk.create(to);
  const auto read = [&](auto offset, auto part) { input.read(offset, part); };
  const auto write = [&](auto /*offset*/, auto part) {
    output.write(part);
    return nullptr;
  };
  run_copies({{input.size(), read, write}}, 1, cached_part_bytes);
  return output;
}

std::vector<FileToCopy> files_to_copy(const Entry& entry) {
  std::vector<FileToCopy> files;
  for (const auto& [name, digest] : entry.checksums)
    files.push_back({name, entry.bytes_of(name), digest});
  std::ranges::stable_sort(files, std::greater{}, &FileToCopy::bytes);
  return files;
}

std::vector<FileToCopy> files_to_copy(const Entry& entry, Disk target, const Path& dir,
                                      const History& history) {
  const auto least_bytes = Environment().least_shared_bytes;
  auto files = files_to_copy(entry);
  for (auto& file : files) {
    if (file.bytes < least_bytes || !names::is_tensor_file(file.name)) continue;
    const auto originals = originals_for_copy(history, entry, file.name);
    const auto found = find_original(target, dir, originals, file.name, file.bytes);
    if (!found.empty()) file.original = *found.lexically_relative(dir).begin();
  }
  return files;
}

void copy_files(const std::vector<FileToCopy>& files, Disk source, const Path& from, Disk target,
                const Path& to, const Progress& progress) {
  constexpr std::size_t workers = 8;
  constexpr std::uint64_t part_bytes = 16 << 20;
  std::deque<HashedCopy> hashed;
  std::vector<Copy> copies;
  std::set<Path> folders;
  for (const auto& file : files) {
    const auto original =
        file.original.empty() ? Path() : to.parent_path() / file.original / file.name;
    auto& copy = hashed.emplace_back(
        HashedCopy{file, source, from / file.name, target, to / file.name, original, progress});
    copies.push_back({file.bytes, std::bind_front(&HashedCopy::read, &copy),
                      std::bind_front(&HashedCopy::write, &copy),
                      std::bind_front(&HashedCopy::finish, &copy)});
    folders.insert(copy.to.parent_path());
  }
  for (const auto& folder : folders) target.ensure_folder(folder);
  run_copies(copies, workers, part_bytes);
  for (const auto& folder : folders) target.sync_folder(folder);
}

}  // namespace stepkeep
