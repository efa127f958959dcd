#include "io/bucket_files.hpp"

#include <array>
#include <set>

#include "io/object_file.hpp"

namespace stepkeep {
namespace {

[[noreturn]] void throw_cause(std::errc cause) {
  throw std::system_error(std::make_error_code(cause));
}

}  // namespace

BucketFiles::BucketFiles(BucketReader& reader, Bucket& writer, const Path& address)
    : reader_(reader),
      writer_(writer),
      prefix_(address.native() + '/'),
      uncached_(&reader == &writer ? nullptr
                                   : std::make_unique<BucketFiles>(writer, writer, address)) {}

bool BucketFiles::holds(const Path& path) const {
  return (path.native() + '/').starts_with(prefix_);
}

std::string BucketFiles::key_of(const Path& path) const {
  if (!holds(path)) throw_cause(std::errc::no_such_file_or_directory);
  auto key = (path.native() + '/').substr(prefix_.size());
  while (key.ends_with('/')) key.pop_back();
  return key;
}

std::unique_ptr<File> BucketFiles::open(const Path& path) {
  const auto object = find_object(reader_, key_of(path));
  if (!object) throw_cause(std::errc::no_such_file_or_directory);
  return open_object(reader_, object->key, object->bytes);
}

std::unique_ptr<File> BucketFiles::open_with_known_size(const Path& path, std::uint64_t bytes) {
  return open_object(reader_, key_of(path), bytes);
}

std::unique_ptr<File> BucketFiles::create(const Path& path, IfTaken if_taken, std::uint64_t bytes) {
  return create_object(writer_, key_of(path), if_taken, bytes);
}

std::unique_ptr<File> BucketFiles::lock(const Path& /*path*/) {
  throw_cause(std::errc::not_supported);
}

FileKind BucketFiles::kind(const Path& path, Links /*links*/) {
  if (!holds(path)) return FileKind::absent;
  const auto key = key_of(path);
  if (key.empty() || !reader_.list(key + '/').empty()) return FileKind::folder;
  return find_object(reader_, key) ? FileKind::file : FileKind::absent;
}

std::vector<std::string> BucketFiles::list(const Path& folder) {
  const auto key = key_of(folder);
  const auto prefix = key.empty() ? key : key + '/';
  std::set<std::string> children;
  for (const auto& object : reader_.list(prefix)) {
    const auto rest = object.key.substr(prefix.size());
    children.insert(rest.substr(0, rest.find('/')));
  }
  children.erase("");
  return {children.begin(), children.end()};
}

void BucketFiles::rename(const Path& /*from*/, const Path& /*to*/, IfTaken /*if_taken*/) {
  throw_cause(std::errc::not_supported);
}

Reuse BucketFiles::reuse(const Path& /*path*/, std::uint64_t bytes) {
  // Amazon copies no range of a smaller object, and one request uploads it.
  constexpr std::uint64_t largest_uploaded = 5 << 20;
  return bytes > largest_uploaded ? writer_.reuse() : Reuse::none;
}

bool BucketFiles::copy(const Path& from, const Path& to, std::uint64_t bytes) {
  return copy_object(writer_, key_of(from), key_of(to), bytes);
}

std::unique_ptr<File> BucketFiles::create_from(const Path& original, const Path& path,
                                               std::uint64_t bytes) {
  return create_object(writer_, key_of(path), IfTaken::fail, bytes, key_of(original));
}

void BucketFiles::remove(const Path& path) { writer_.remove(std::array{key_of(path)}); }

}  // namespace stepkeep
