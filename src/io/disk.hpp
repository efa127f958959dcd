#pragma once

// Whole operations on top of the FileSystem seam. They retry what was interrupted or cut short,
// allow for what network file systems lack, and throw Error{io} with the path and the cause.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/fail.hpp"
#include "io/file_system.hpp"
#include "stepkeep/error.hpp"

namespace stepkeep {

/// Whether the cause says that this file system does not do such a thing at all.
bool is_unsupported(const Error& error);
bool is_absent(const Error& error);
bool is_out_of_space(const Error& error);
/// Whether a failed rename says that the folder holds more files than this mount will move.
bool is_over_rename_limit(const Error& error);

/// Reads may run side by side.
class InputFile {
 public:
  InputFile(Path path, std::unique_ptr<File> file);

  [[nodiscard]] const Path& path() const { return path_; }
  /// The size when it was opened.
  [[nodiscard]] std::uint64_t size() const { return size_; }
  /// Fills `out`. Throws Error{malformed} if the file ends first.
  void read(std::uint64_t offset, std::span<std::byte> out) const;
  [[nodiscard]] std::string read_text(std::uint64_t offset, std::size_t bytes) const;
  /// Throws Error{malformed}, without reading, if the file is longer than `limit`.
  [[nodiscard]] std::string read_all(std::size_t limit) const;
  /// Makes durable what another program wrote.
  void sync() const;

 private:
  Path path_;
  std::unique_ptr<File> file_;
  std::uint64_t size_;
};

class OutputFile {
 public:
  OutputFile(Path path, std::unique_ptr<File> file)
      : path_(std::move(path)), file_(std::move(file)) {}

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  /// Writes `part`, or returns the work that does. See `File::queue_part`.
  [[nodiscard]] std::function<void()> write_or_queue(std::span<const std::byte> part);
  /// Makes the contents durable. A failed sync is never retried: the system may have dropped the
  /// data, and would report success the second time.
  void sync();
  void close();
  /// Syncs and closes.
  void finish();

 private:
  Path path_;
  std::unique_ptr<File> file_;
};

/// What a folder holds, at any depth, as relative paths.
struct Tree {
  std::vector<std::string> folders;  ///< Parents first.
  std::vector<std::string> files;
};

class Disk {
 public:
  Disk() : Disk(system_files()) {}
  explicit Disk(FileSystem& files) : files_(&files) {}

  [[nodiscard]] FileSystem& file_system() const { return *files_; }

  [[nodiscard]] FileKind kind(const Path& path, Links links = Links::keep) const;
  [[nodiscard]] bool exists(const Path& path) const { return kind(path) != FileKind::absent; }
  /// Whether anything but an empty folder is at `path`.
  [[nodiscard]] bool is_occupied(const Path& path) const;
  /// As `exists`, for what another host has made. It waits for as long as the mount may lag.
  [[nodiscard]] bool appears(const Path& path) const;
  /// What to add to an error after `appears` has waited in vain. Empty where nothing lags.
  [[nodiscard]] std::string advice_on_lag(const Path& path) const;
  [[nodiscard]] MountHabits habits(const Path& path) const { return files_->habits(path); }
  [[nodiscard]] StorageTraits traits(const Path& path) const { return files_->traits(path); }
  /// Whether code that knows nothing of stepkeep can write at `path`, which it cannot in a bucket.
  [[nodiscard]] bool is_open_to_writers(const Path& path) const { return traits(path).has_folders; }
  /// The names in a folder, sorted. A folder that is absent has none.
  [[nodiscard]] std::vector<std::string> list(const Path& folder) const;
  /// Throws Error{unsupported} for anything but files and folders, and past the depth limit.
  [[nodiscard]] Tree walk(const Path& folder, Links links) const;

  /// Throws Error{malformed} for anything but a regular file.
  [[nodiscard]] InputFile open(const Path& path) const;
  /// See `FileSystem::open_with_known_size`.
  [[nodiscard]] InputFile open(const Path& path, std::uint64_t expected_bytes) const;
  /// See `FileSystem::open_past_cache`.
  [[nodiscard]] InputFile open_past_cache(const Path& path) const;
  /// As `open`, but the file takes a descriptor only while it is being read.
  [[nodiscard]] InputFile open_lazily(const Path& path) const;
  [[nodiscard]] std::string read_text(const Path& path, std::size_t limit) const;
  /// As `read_text`, but an absent file is no error.
  [[nodiscard]] std::optional<std::string> try_read_text(const Path& path, std::size_t limit) const;

  /// Never overwrites.
  [[nodiscard]] OutputFile create(const Path& path, std::uint64_t expected_bytes = 0) const;
  /// See `FileSystem::create_from`.
  [[nodiscard]] OutputFile create_from(const Path& original, const Path& path,
                                       std::uint64_t bytes) const;
  /// Creates a file with durable contents.
  void write_file(const Path& path, std::string_view text) const;
  /// Gives a file new contents in place, durably.
  void overwrite_file(const Path& path, std::string_view text) const;
  /// Gives a file new contents, durably. Readers see the old ones or the new. Where nothing can be
  /// renamed they may see a torn file, but then its `names::draft` holds the new contents.
  void replace_file(const Path& path, std::string_view text) const;

  void make_folder(const Path& folder) const;
  /// Creates the folder and its parents where they are absent, durably.
  void ensure_folder(const Path& folder) const;
  /// As `ensure_folder`, for one that only this user may enter. Refuses another user's.
  void ensure_private_folder(const Path& folder) const;
  void sync_folder(const Path& folder) const;
  /// Never replaces `to`.
  void rename(const Path& from, const Path& to) const;
  /// Gives `from` the place of the file `to`, in one step.
  void rename_over(const Path& from, const Path& to) const { rename(from, to, IfTaken::overwrite); }
  [[nodiscard]] Reuse reuse(const Path& path, std::uint64_t bytes) const {
    return files_->reuse(path, bytes);
  }
  /// See `FileSystem::copy`.
  [[nodiscard]] bool try_copy(const Path& from, const Path& to, std::uint64_t bytes) const;
  /// Gives the file `from` the new name `to` as well. Returns false, having changed nothing, where
  /// that cannot be done, or `is_same_file` would not tell of it.
  [[nodiscard]] bool try_link(const Path& from, const Path& to) const;
  [[nodiscard]] bool is_same_file(const Path& left, const Path& right) const {
    return files_->is_same_file(left, right);
  }
  /// Removes a file, a link or an empty folder, if it is there.
  void remove(const Path& path) const;
  /// Removes `path` with all that it holds, and follows no link.
  void remove_tree(const Path& path) const;
  /// As `remove_tree`, but leaves for later what NFS keeps because a reader has it open.
  void remove_scratch(const Path& path) const;

  /// See FileSystem::lock.
  [[nodiscard]] OutputFile lock(const Path& path) const;

 private:
  void rename(const Path& from, const Path& to, IfTaken if_taken) const;
  void walk_into(const Path& root, const std::string& prefix, Links links, Tree& tree) const;

  FileSystem* files_;
};

}  // namespace stepkeep
