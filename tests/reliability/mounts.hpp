#pragma once

#include <array>
#include <cstdint>

#include "support/watched_files.hpp"

namespace stepkeep::test {

enum class Mount : std::uint8_t {
  local,
  nfs,      ///< Refuses rename flags, and reports a failure for every rename that it has made.
  bucket,   ///< Renames nothing and has no locks, so that stepkeep must choose commit=marker.
  gcsfuse,  ///< Renames a folder one file at a time, and the mount table tells.
  limited,  ///< Answers EMFILE for a folder of several files, and the mount table does not tell.
};

inline std::string name_of(Mount mount) {
  return std::array{"Local", "Nfs", "Bucket", "Gcsfuse", "Limited"}.at(
      static_cast<std::size_t>(mount));
}

/// Another file system, with the habits of a kind of mount.
class MountedFiles : public WatchedFiles {
 public:
  explicit MountedFiles(Mount mount, FileSystem& inner = system_files())
      : WatchedFiles(inner), mount_(mount), inner_(&inner) {
    if (mount == Mount::gcsfuse) known_habits = {.renames_in_steps = true};
  }

  MountHabits known_habits;
  std::size_t rename_limit = 1;  ///< Of `Mount::limited`.

  MountHabits habits(const Path& /*path*/) override { return known_habits; }

  std::unique_ptr<File> lock(const Path& path) override {
    if (mount_ == Mount::bucket) throw_errno(ENOTSUP);
    return WatchedFiles::lock(path);
  }

  void link(const Path& from, const Path& to) override {
    if (mount_ != Mount::local && mount_ != Mount::nfs) throw_errno(EPERM);
    WatchedFiles::link(from, to);
    if (mount_ == Mount::nfs) throw_errno(EEXIST);
  }

  void rename(const Path& from, const Path& to, IfTaken if_taken) override {
    if (mount_ == Mount::bucket) throw_errno(ENOSYS);
    if (mount_ == Mount::nfs && if_taken == IfTaken::fail) throw_errno(EINVAL);
    if (mount_ == Mount::limited && is_folder(from) && inner_->list(from).size() > rename_limit)
      throw_errno(EMFILE);
    if (mount_ == Mount::gcsfuse && is_folder(from)) {
      make_folder(to);
      for (const auto& name : Disk(*inner_).list(from)) rename(from / name, to / name, if_taken);
      remove(from);
      return;
    }
    WatchedFiles::rename(from, to, if_taken);
    if (mount_ == Mount::nfs) throw_errno(ENOENT);
  }

 private:
  [[nodiscard]] bool is_folder(const Path& path) const {
    return inner_->kind(path, Links::keep) == FileKind::folder;
  }

  Mount mount_;
  FileSystem* inner_;
};

}  // namespace stepkeep::test
