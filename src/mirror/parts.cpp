#include "mirror/parts.hpp"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "fail.hpp"
#include "format/names.hpp"
#include "transfer/parallel.hpp"
#include "transfer/staging_buffer.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t workers = 8;
constexpr std::uint64_t usual_part_bytes = 16 << 20;
constexpr std::uint64_t most_parts = 10'000;  // S3's limit for one object.

struct Part {
  std::size_t file = 0;
  std::size_t index = 0;
  std::size_t count = 0;  ///< Of its file's parts.
  std::uint64_t offset = 0;
  std::size_t bytes = 0;
};

/// Files take turns, a few at a time, so that several can be hashed at once and few are open.
std::vector<Part> cut_parts(const std::vector<SizedFile>& files) {
  std::vector<Part> parts;
  for (std::size_t file = 0; file < files.size(); ++file) {
    const auto bytes = files[file].bytes;
    const auto size = (bytes / (usual_part_bytes * most_parts) + 1) * usual_part_bytes;
    const auto count = std::max<std::uint64_t>((bytes + size - 1) / size, 1);
    for (std::size_t index = 0; index < count; ++index) {
      parts.push_back({file, index, count, index * size, std::min(size, bytes - index * size)});
    }
  }
  std::ranges::stable_sort(
      parts, {}, [](const Part& part) { return std::pair(part.file / workers, part.index); });
  return parts;
}

/// Calls `move` with each part and memory for it. A file's parts begin in order.
void for_each_part(const std::vector<SizedFile>& files,
                   const std::function<void(const Part&, std::span<std::byte>)>& move) {
  const auto parts = cut_parts(files);
  std::atomic<std::size_t> next = 0;
  parallel_for(std::min(workers, parts.size()), workers, [&](std::size_t) {
    StagingBuffer buffer;
    const auto memory = buffer.reserve(std::ranges::max(parts, {}, &Part::bytes).bytes);
    try {
      for (auto index = next++; index < parts.size(); index = next++) {
        move(parts[index], memory.first(parts[index].bytes));
      }
    } catch (...) {
      next = parts.size();
      throw;
    }
  });
}

struct Outgoing {
  std::mutex mutex;
  std::optional<Bucket::Upload> upload;
  std::vector<std::string> receipts;
  std::size_t sent = 0;

  void send(Bucket& bucket, const std::string& key, const Part& part,
            std::span<const std::byte> bytes) {
    if (part.count == 1) {
      bucket.write(key, bytes, IfTaken::fail);
      return;
    }
    std::unique_lock lock(mutex);
    const auto own = upload ? *upload : upload.emplace(bucket.begin_upload(key));
    receipts.resize(part.count);
    lock.unlock();
    auto receipt = bucket.write_part(own, part.index, bytes);
    lock.lock();
    receipts[part.index] = std::move(receipt);
    if (++sent == part.count) bucket.finish_upload(own, receipts);
  }
};

/// Parts arrive in any order, and take their turns to be hashed and written.
class Incoming {
 public:
  /// Returns false if an earlier part has failed.
  bool await_turn(const Part& part) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return failed_ || next_ == part.index; });
    return !failed_;
  }
  void end_turn(bool succeeded) {
    const std::scoped_lock guard(mutex_);
    failed_ |= !succeeded;
    ++next_;
    changed_.notify_all();
  }

  Sha256 hash;
  std::optional<OutputFile> file;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t next_ = 0;
  bool failed_ = false;
};

void read_part(Bucket& bucket, const Entry& entry, const std::string& name, const Part& part,
               std::span<std::byte> bytes) try {
  if (!bytes.empty()) bucket.read(cat(entry.path.filename(), '/', name), part.offset, bytes);
} catch (const Error& error) {
  if (!is_absent(error)) throw;
  fail(ErrorCode::file_list_mismatch, entry.path / name, " is missing");
}

}  // namespace

std::vector<SizedFile> files_to_move(const Entry& entry) {
  std::vector<SizedFile> files{{std::string(names::manifest), entry.manifest_bytes}};
  for (const auto& [name, bytes] : entry.manifest.files) files.push_back({name, bytes});
  std::ranges::stable_sort(files, std::greater{}, &SizedFile::bytes);
  return files;
}

void upload_files(Disk disk, const Path& from, const std::vector<SizedFile>& files, Bucket& bucket,
                  const std::string& folder) {
  std::vector<Outgoing> outgoing(files.size());
  for_each_part(files, [&](const Part& part, std::span<std::byte> bytes) {
    const auto& name = files[part.file].name;
    disk.open(from / name).read(part.offset, bytes);
    outgoing[part.file].send(bucket, cat(folder, '/', name), part, bytes);
  });
}

void download_files(Bucket& bucket, const Entry& entry, Disk disk, const Path& staged,
                    const Progress& progress) {
  const auto files = files_to_move(entry);
  for (const auto& file : files) disk.ensure_folder((staged / file.name).parent_path());
  std::vector<Incoming> incoming(files.size());
  for_each_part(files, [&](const Part& part, std::span<std::byte> bytes) {
    const auto& [name, size] = files[part.file];
    auto& own = incoming[part.file];
    try {
      read_part(bucket, entry, name, part, bytes);
      if (progress) progress(bytes.size());
      if (!own.await_turn(part)) return;
      auto& file = own.file ? *own.file : own.file.emplace(disk.create(staged / name, size));
      own.hash.update(bytes);
      file.write(bytes);
      if (part.index + 1 == part.count) {
        require_digest(entry, name, own.hash.finish());
        file.finish();
      }
      own.end_turn(true);
    } catch (...) {
      own.end_turn(false);
      throw;
    }
  });
  for (const auto& folder : disk.walk(staged, Links::keep).folders)
    disk.sync_folder(staged / folder);
}

}  // namespace stepkeep
