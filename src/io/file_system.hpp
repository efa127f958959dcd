#pragma once

// The one seam to the system's files. Each method is about one system call, throws
// std::system_error with its errno, and retries nothing. All are safe from any thread.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

namespace stepkeep {

using Path = std::filesystem::path;

enum class FileKind : std::uint8_t { absent, file, folder, link, other };
enum class Links : std::uint8_t { follow, keep };
enum class IfTaken : std::uint8_t { fail, overwrite };

/// How a new file can get the bytes of a stored one, without their being written again.
enum class Reuse : std::uint8_t {
  none,
  link,
  copy,           ///< The server copies, and only reading the copy shows what it holds.
  checked_parts,  ///< The server copies part by part, and reports each part's true digest.
};

/// An open file. Destroying it closes it, and drops any error.
class File {
 public:
  virtual ~File() = default;
  /// May read fewer bytes than asked. Returns 0 at the end.
  virtual std::size_t read(std::uint64_t offset, std::span<std::byte> out) = 0;
  /// Appends. May write fewer bytes than asked.
  virtual std::size_t write(std::span<const std::byte> in) = 0;
  /// For a file that takes several parts at once: appends `part`, but returns the work of sending
  /// it, which may run beside that of other parts. Other files return nothing, and do nothing.
  /// Not to be mixed with `write`. All parts but the last have one size, of 5 MiB or more.
  virtual std::function<void()> queue_part(std::span<const std::byte> /*part*/) { return {}; }
  virtual std::uint64_t size() = 0;
  virtual void sync() = 0;
  virtual void close() = 0;
};

/// What differs between kinds of storage. The defaults are those of anything mounted.
struct StorageTraits {
  /// If not, a folder is only what the paths in it begin with, and cannot be made or renamed.
  bool has_folders = true;
  /// Whether each read is a request. It then takes no descriptor, and may bring other bytes than
  /// the same read did before.
  bool reads_by_request = false;
};

/// What a mount does that no call's result reveals. The defaults are those of a local disk.
struct MountHabits {
  /// It may rename a folder one file at a time, so that a crash leaves half of it on each side.
  bool renames_in_steps = false;
  bool locks_one_host_only = false;
  bool keeps_locks_of_dead_hosts = false;
  /// For how long it may deny that a file exists which another host has made.
  double lag_seconds = 0;
};

/// The habits of the device "major:minor" in `mount_table`, laid out as /proc/self/mountinfo.
MountHabits habits_in(std::string_view mount_table, std::string_view device);

class FileSystem {
 public:
  virtual ~FileSystem() = default;

  /// Opens for reading, and never blocks. Returns null if `path` is not a regular file.
  virtual std::unique_ptr<File> open(const Path& path) = 0;
  /// As `open`, for a file that should have `bytes`. That may spare a look at it, so that a file
  /// which is absent or short fails only when it is read.
  virtual std::unique_ptr<File> open_with_known_size(const Path& path, std::uint64_t /*bytes*/) {
    return open(path);
  }
  /// As `open`, for one pass in aligned blocks over what the storage itself holds.
  virtual std::unique_ptr<File> open_past_cache(const Path& path) { return open(path); }
  /// Opens an empty file for writing. `expected_bytes`, unless 0, is how many will be written.
  virtual std::unique_ptr<File> create(const Path& path, IfTaken if_taken,
                                       std::uint64_t expected_bytes) = 0;
  /// Opens an emptied file for writing, and holds a lock on it for as long as it is open in this
  /// process; a forked child does not share it. EWOULDBLOCK means that another has it.
  virtual std::unique_ptr<File> lock(const Path& path) = 0;
  /// Whether anyone holds that lock, or empty where it cannot tell. It takes no lock to find out.
  virtual std::optional<bool> is_locked(const Path& /*path*/) { return std::nullopt; }

  virtual FileKind kind(const Path& path, Links links) = 0;
  virtual std::vector<std::string> list(const Path& folder) = 0;
  virtual void make_folder(const Path& folder) = 0;
  /// Creates a folder that only this user can enter, or makes one of this user's so.
  virtual void make_private_folder(const Path& folder) {
    if (kind(folder, Links::keep) == FileKind::absent) make_folder(folder);
  }
  /// Makes the folder's entries durable.
  virtual void sync_folder(const Path& folder) = 0;
  virtual void rename(const Path& from, const Path& to, IfTaken if_taken) = 0;
  /// What is worth trying for a file of so many `bytes`. Makes no system call and no request.
  virtual Reuse reuse(const Path& /*path*/, std::uint64_t /*bytes*/) { return Reuse::link; }
  /// For `Reuse::copy`. Returns false, having made no file, if the server does not copy.
  virtual bool copy(const Path& /*from*/, const Path& /*to*/, std::uint64_t /*bytes*/) {
    return false;
  }
  /// For `Reuse::checked_parts`: as `create`, but parts that `original` has are not sent.
  virtual std::unique_ptr<File> create_from(const Path& /*original*/, const Path& path,
                                            std::uint64_t bytes) {
    return create(path, IfTaken::fail, bytes);
  }
  /// Gives the file `from` a further name.
  virtual void link(const Path& /*from*/, const Path& /*to*/) {
    throw std::system_error(std::make_error_code(std::errc::not_supported));
  }
  /// Whether both are names of one file. One that is absent is no error.
  virtual bool is_same_file(const Path& /*left*/, const Path& /*right*/) { return false; }
  /// Removes a file, a link or an empty folder.
  virtual void remove(const Path& path) = 0;

  /// The habits of the mount on which `path` is or would be. Gives the defaults where it cannot
  /// tell.
  virtual MountHabits habits(const Path& /*path*/) { return {}; }
  /// Makes no system call and no request.
  virtual StorageTraits traits(const Path& /*path*/) { return {}; }
  /// The same files as they are now, for a file system that answers from an earlier listing.
  virtual FileSystem& uncached() { return *this; }
};

FileSystem& system_files();

}  // namespace stepkeep
