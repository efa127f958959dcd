#pragma once

#include <array>
#include <cstdint>

#include "support/watched_files.hpp"

namespace stepkeep::test {

enum class Mount : std::uint8_t {
  local,
  nfs,     ///< Refuses rename flags, and reports a failure for every rename that it has made.
  bucket,  ///< Renames nothing and has no locks, so that stepkeep must choose commit=marker.
};

inline std::string name_of(Mount mount) {
  return std::array{"Local", "Nfs", "Bucket"}.at(static_cast<std::size_t>(mount));
}

/// Another file system, with the habits of a kind of mount.
class MountedFiles : public WatchedFiles {
 public:
  explicit MountedFiles(Mount mount, FileSystem& inner = system_files())
      : WatchedFiles(inner), mount_(mount) {}

  std::unique_ptr<File> lock(const Path& path) override {
    if (mount_ == Mount::bucket) throw_errno(ENOTSUP);
    return WatchedFiles::lock(path);
  }

  void rename(const Path& from, const Path& to, IfTaken if_taken) override {
    if (mount_ == Mount::bucket) throw_errno(ENOSYS);
    if (mount_ == Mount::nfs && if_taken == IfTaken::fail) throw_errno(EINVAL);
    WatchedFiles::rename(from, to, if_taken);
    if (mount_ == Mount::nfs) throw_errno(ENOENT);
  }

 private:
  Mount mount_;
};

}  // namespace stepkeep::test
