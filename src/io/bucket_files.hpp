#pragma once

#include "io/bucket.hpp"

namespace stepkeep {

inline constexpr StorageTraits bucket_traits{.has_folders = false, .reads_by_request = true};

/// A bucket as a file system, whose paths start with `address`. A folder exists while it holds an
/// object, and nothing can be renamed or locked.
class BucketFiles final : public FileSystem {
 public:
  /// `reader` answers all that only looks, and may do so from a listing that it keeps.
  BucketFiles(BucketReader& reader, Bucket& writer, const Path& address);

  std::unique_ptr<File> open(const Path& path) override;
  std::unique_ptr<File> open_with_known_size(const Path& path, std::uint64_t bytes) override;
  std::unique_ptr<File> open_past_cache(const Path& path) override { return uncached().open(path); }
  std::unique_ptr<File> create(const Path& path, IfTaken if_taken, std::uint64_t bytes) override;
  std::unique_ptr<File> lock(const Path& path) override;
  FileKind kind(const Path& path, Links links) override;
  std::vector<std::string> list(const Path& folder) override;
  void make_folder(const Path& /*folder*/) override {}
  void make_private_folder(const Path& /*folder*/) override {}
  void sync_folder(const Path& /*folder*/) override {}
  void rename(const Path& from, const Path& to, IfTaken if_taken) override;
  Reuse reuse(const Path& path, std::uint64_t bytes) override;
  bool copy(const Path& from, const Path& to, std::uint64_t bytes) override;
  std::unique_ptr<File> create_from(const Path& original, const Path& path,
                                    std::uint64_t bytes) override;
  void remove(const Path& path) override;
  MountHabits habits(const Path& /*path*/) override { return {.locks_one_host_only = true}; }
  StorageTraits traits(const Path& /*path*/) override { return bucket_traits; }
  FileSystem& uncached() override { return uncached_ ? *uncached_ : *this; }

 private:
  [[nodiscard]] bool holds(const Path& path) const;
  /// Empty for the address itself. Throws ENOENT for a path outside it.
  [[nodiscard]] std::string key_of(const Path& path) const;

  BucketReader& reader_;
  Bucket& writer_;
  std::string prefix_;
  std::unique_ptr<BucketFiles> uncached_;  ///< Null if the writer is the reader.
};

}  // namespace stepkeep
