#undef _GLIBCXX_USE_CXX11_ABI  // See the header.

#include "io/folders.hpp"

#include <boost/filesystem/directory.hpp>
#include <boost/filesystem/operations.hpp>
#include <system_error>

namespace stepkeep::folders {
namespace {

namespace fs = boost::filesystem;
using Status = boost::system::error_code;

void check(const Status& status) {
  if (status) throw std::system_error(status.value(), std::generic_category());
}

}  // namespace

FileKind kind(const char* path, Links links) {
  Status status;
  const auto found =
      links == Links::keep ? fs::symlink_status(path, status) : fs::status(path, status);
  if (fs::status_known(found) && !fs::exists(found)) return FileKind::absent;
  check(status);
  if (fs::is_regular_file(found)) return FileKind::file;
  if (fs::is_directory(found)) return FileKind::folder;
  return fs::is_symlink(found) ? FileKind::link : FileKind::other;
}

void list(const char* folder, const std::function<void(std::string_view name)>& visit) {
  Status status;
  for (fs::directory_iterator each(folder, status); !status && each != fs::directory_iterator();
       each.increment(status)) {
    visit(each->path().filename().native());
  }
  check(status);
}

void make(const char* folder) {
  Status status;
  const bool is_new = fs::create_directory(folder, status);
  check(status);
  if (!is_new) throw std::system_error(std::make_error_code(std::errc::file_exists));
}

void remove(const char* path) {
  Status status;
  fs::remove(path, status);
  check(status);
}

}  // namespace stepkeep::folders
