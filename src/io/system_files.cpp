// The FileSystem of this machine. POSIX serves for what Boost.Filesystem lacks: descriptors, syncs,
// locks, and a rename that does not replace.

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <mutex>
#include <set>
#include <sstream>
#include <system_error>
#include <utility>

#include "base/text.hpp"
#include "io/file_system.hpp"
#include "io/folders.hpp"

namespace stepkeep {
namespace {

template <class Result>
Result checked(Result result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

class PosixFile : public File {
 public:
  PosixFile(const Path& path, int flags)
      : descriptor_(checked(::open(path.c_str(), flags | O_CLOEXEC, 0666))) {}
  ~PosixFile() override { drop(); }
  PosixFile(const PosixFile&) = delete;
  PosixFile& operator=(const PosixFile&) = delete;

  std::size_t read(std::uint64_t offset, std::span<std::byte> out) override {
    return checked(::pread(descriptor_, out.data(), out.size(), static_cast<off_t>(offset)));
  }
  std::size_t write(std::span<const std::byte> in) override {
    return checked(::write(descriptor_, in.data(), in.size()));
  }
  std::uint64_t size() override { return status().st_size; }
  void sync() override { checked(::fsync(descriptor_)); }
  void close() override { checked(::close(std::exchange(descriptor_, -1))); }

  void drop() noexcept {
    if (descriptor_ >= 0) ::close(std::exchange(descriptor_, -1));
  }
  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] struct stat status() const {
    struct stat facts{};
    checked(::fstat(descriptor_, &facts));
    return facts;
  }

 private:
  int descriptor_;
};

/// A large file goes past the page cache. That is the fastest way to stable storage, and it evicts
/// none of the training data.
class DirectFile final : public PosixFile {
 public:
  static constexpr std::uint64_t worthwhile_bytes = 1 << 20;

  DirectFile(const Path& path, int flags, std::uint64_t expected_bytes) : PosixFile(path, flags) {
    // Both are hints. Where one is refused, plain writes still work, and report a full disk.
    if (expected_bytes > 0) ::fallocate(descriptor(), 0, 0, static_cast<off_t>(expected_bytes));
    direct_ = ::fcntl(descriptor(), F_SETFL, O_DIRECT) == 0;
  }

  std::size_t read(std::uint64_t offset, std::span<std::byte> out) override {
    return transfer(out, [&](std::size_t bytes) {
      return ::pread(descriptor(), out.data(), bytes, static_cast<off_t>(offset));
    });
  }
  std::size_t write(std::span<const std::byte> in) override {
    return transfer(in, [&](std::size_t bytes) { return ::write(descriptor(), in.data(), bytes); });
  }

  void sync() override {
    PosixFile::sync();
    ::posix_fadvise(descriptor(), 0, 0, POSIX_FADV_DONTNEED);
  }

 private:
  template <class Call>
  std::size_t transfer(std::span<const std::byte> memory, const Call& call) {
    constexpr std::size_t block = 4096;
    if (direct_ && memory.size() >= block &&
        reinterpret_cast<std::uintptr_t>(memory.data()) % block == 0) {
      const auto bytes = call(memory.size() / block * block);
      if (bytes >= 0 || errno != EINVAL) return checked(bytes);
    }
    // The file's tail, or a device that wants larger blocks.
    if (std::exchange(direct_, false)) checked(::fcntl(descriptor(), F_SETFL, 0));
    return checked(call(memory.size()));
  }

  bool direct_;
};

struct flock whole_file(decltype(flock::l_type) type) {
  struct flock range{};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  return range;
}

/// A flock belongs to the open file, which fork shares. Children therefore close their copies, or a
/// data-loader worker would keep the run folder locked after its parent's death.
///
/// The only test for a flock is to take it, which could make a starting job fail. So the file also
/// gets a range lock, which others can ask about. Nothing depends on that one for exclusion.
class LockedFile final : public PosixFile {
 public:
  static std::unique_ptr<File> acquire(const Path& path) {
    std::unique_ptr<LockedFile> file;
    {
      const std::scoped_lock guard(registry().mutex);
      file = std::make_unique<LockedFile>(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK);
      registry().files.insert(file.get());
    }
    checked(::flock(file->descriptor(), LOCK_EX | LOCK_NB));
    file->set_range_lock(F_WRLCK);
    checked(::ftruncate(file->descriptor(), 0));
    return file;
  }

  using PosixFile::PosixFile;
  ~LockedFile() override {
    const std::scoped_lock guard(registry().mutex);
    registry().files.erase(this);
    // A child that has not run yet still has its copy, so closing alone might not unlock.
    set_range_lock(F_UNLCK);
    ::flock(descriptor(), LOCK_UN);
    drop();
  }

 private:
  void set_range_lock(decltype(flock::l_type) type) {
    auto range = whole_file(type);
    ::fcntl(descriptor(), F_OFD_SETLK, &range);
  }

  struct Registry {
    std::mutex mutex;
    std::set<LockedFile*> files;
  };

  /// Never destroyed: a Checkpointer may be a global that outlives it.
  static Registry& registry() {
    static Registry* const instance = [] {
      ::pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                       [] {
                         for (auto* file : registry().files) file->drop();
                         registry().mutex.unlock();
                       });
      return new Registry;
    }();
    return *instance;
  }
};

class SystemFiles final : public FileSystem {
 public:
  std::unique_ptr<File> open(const Path& path) override {
    auto file = std::make_unique<PosixFile>(path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
    if (!S_ISREG(file->status().st_mode)) return nullptr;
    ::posix_fadvise(file->descriptor(), 0, 0, POSIX_FADV_SEQUENTIAL);  // Reads further ahead.
    return file;
  }

  std::unique_ptr<File> open_past_cache(const Path& path) override {
    auto file = std::make_unique<DirectFile>(path, O_RDONLY | O_NONBLOCK | O_NOCTTY, 0);
    if (!S_ISREG(file->status().st_mode)) return nullptr;
    return file;
  }

  std::unique_ptr<File> create(const Path& path, IfTaken if_taken,
                               std::uint64_t expected_bytes) override {
    const int existing = if_taken == IfTaken::fail ? O_EXCL : O_TRUNC | O_NOFOLLOW;
    const int flags = O_WRONLY | O_CREAT | existing;
    if (expected_bytes < DirectFile::worthwhile_bytes)
      return std::make_unique<PosixFile>(path, flags);
    return std::make_unique<DirectFile>(path, flags, expected_bytes);
  }

  std::unique_ptr<File> lock(const Path& path) override { return LockedFile::acquire(path); }

  std::optional<bool> is_locked(const Path& path) override {
    const PosixFile file(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
    auto range = whole_file(F_RDLCK);
    if (::fcntl(file.descriptor(), F_OFD_GETLK, &range) != 0) return std::nullopt;
    return range.l_type != F_UNLCK;
  }

  FileKind kind(const Path& path, Links links) override {
    return folders::kind(path.c_str(), links);
  }
  std::vector<std::string> list(const Path& folder) override {
    std::vector<std::string> names;
    folders::list(folder.c_str(), [&](std::string_view name) { names.emplace_back(name); });
    return names;
  }
  void make_folder(const Path& folder) override { folders::make(folder.c_str()); }

  void make_private_folder(const Path& folder) override {
    if (::mkdir(folder.c_str(), S_IRWXU) == 0) return;
    if (errno != EEXIST) checked(-1);
    struct stat found{};
    checked(::lstat(folder.c_str(), &found));
    if (!S_ISDIR(found.st_mode) || found.st_uid != ::geteuid())
      throw std::system_error(std::make_error_code(std::errc::operation_not_permitted));
    if ((found.st_mode & (S_IRWXG | S_IRWXO)) != 0) checked(::chmod(folder.c_str(), S_IRWXU));
  }

  void sync_folder(const Path& folder) override {
    PosixFile(folder, O_RDONLY | O_DIRECTORY).sync();
  }

  void rename(const Path& from, const Path& to, IfTaken if_taken) override {
    const unsigned flags = if_taken == IfTaken::fail ? RENAME_NOREPLACE : 0;
    checked(::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), flags));
  }

  void link(const Path& from, const Path& to) override {
    checked(::link(from.c_str(), to.c_str()));
  }

  bool is_same_file(const Path& left, const Path& right) override {
    struct stat one{};
    struct stat other{};
    return ::stat(left.c_str(), &one) == 0 && ::stat(right.c_str(), &other) == 0 &&
           one.st_dev == other.st_dev && one.st_ino == other.st_ino;
  }

  void remove(const Path& path) override { folders::remove(path.c_str()); }

  MountHabits habits(const Path& path) override {
    struct stat facts{};
    for (auto place = path; ::stat(place.empty() ? "." : place.c_str(), &facts) != 0;
         place = place.parent_path()) {
      if (!place.has_relative_path()) return {};
    }
    std::ostringstream table;
    table << std::ifstream("/proc/self/mountinfo").rdbuf();
    return habits_in(table.str(), cat(major(facts.st_dev), ':', minor(facts.st_dev)));
  }
};

MountHabits habits_of(std::string_view type, const std::string& options) {
  // NFS and mountpoint-s3 with a cache remember for up to a minute that a name is absent.
  constexpr double longest_lag_seconds = 70;
  // A plain "fuse" is mountpoint-s3, or may be any of the others under Kubernetes.
  constexpr std::array buckets{"fuse",        "fuse.gcsfuse", "fuse.geesefs",
                               "fuse.goofys", "fuse.rclone",  "fuse.s3fs"};
  const auto has = [&](std::string_view option) {
    return cat(',', options, ',').find(cat(',', option, ',')) != std::string::npos;
  };
  const bool is_bucket = std::ranges::find(buckets, type) != buckets.end();
  const bool is_nfs = type == "nfs" || type == "nfs4";
  const bool has_local_locks =
      is_bucket || has("local_lock=all") || has("local_lock=flock") || has("localflock");
  return {.renames_in_steps = is_bucket,
          .locks_one_host_only = has_local_locks,
          .keeps_locks_of_dead_hosts = is_nfs && !has_local_locks,
          .lag_seconds = is_bucket || is_nfs ? longest_lag_seconds : 0};
}

}  // namespace

MountHabits habits_in(std::string_view mount_table, std::string_view device) {
  // A line is "id parent device root place ... - type source options", and spaces are escaped.
  std::istringstream lines{std::string(mount_table)};
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string word;
    if (!(words >> word >> word >> word) || word != device) continue;
    while (word != "-" && words >> word) {
    }
    std::string type;
    words >> type;
    return habits_of(type, line.substr(line.rfind(' ') + 1));
  }
  return {};
}

FileSystem& system_files() {
  static auto* const files = new SystemFiles;  // Never destroyed, like the registry above.
  return *files;
}

}  // namespace stepkeep
