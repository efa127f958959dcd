#include "io/folders.hpp"

#include <system_error>

// Boost.Filesystem is a compiled library, often only a shared one. What must run without Boost
// compiles this file against the standard library's version of it.
#ifdef STEPKEEP_BOOST_FILESYSTEM
#include <boost/filesystem/directory.hpp>
#include <boost/filesystem/operations.hpp>
namespace fs = boost::filesystem;
using Status = boost::system::error_code;
#else
namespace fs = std::filesystem;
using Status = std::error_code;
#endif

namespace stepkeep::folders {
namespace {

void check(const Status& status) {
  if (status) throw std::system_error(status.value(), std::generic_category());
}

}  // namespace

FileKind kind(const Path& path, Links links) {
  Status status;
  const auto found = links == Links::keep ? fs::symlink_status(path.native(), status)
                                          : fs::status(path.native(), status);
  if (fs::status_known(found) && !fs::exists(found)) return FileKind::absent;
  check(status);
  if (fs::is_regular_file(found)) return FileKind::file;
  if (fs::is_directory(found)) return FileKind::folder;
  return fs::is_symlink(found) ? FileKind::link : FileKind::other;
}

std::vector<std::string> list(const Path& folder) {
  Status status;
  std::vector<std::string> names;
  for (fs::directory_iterator each(folder.native(), status);
       !status && each != fs::directory_iterator(); each.increment(status)) {
    names.push_back(each->path().filename().native());
  }
  check(status);
  return names;
}

void make(const Path& folder) {
  Status status;
  const bool is_new = fs::create_directory(folder.native(), status);
  check(status);
  if (!is_new) throw std::system_error(std::make_error_code(std::errc::file_exists));
}

void remove(const Path& path) {
  Status status;
  fs::remove(path.native(), status);
  check(status);
}

}  // namespace stepkeep::folders
