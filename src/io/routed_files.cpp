#include "io/routed_files.hpp"

#include <map>
#include <mutex>
#include <set>

#include "format/names.hpp"
#include "io/object_file.hpp"
#include "io/patient_bucket.hpp"

namespace stepkeep {
namespace {

using names::is_address;

[[noreturn]] void refuse(std::errc cause) { throw std::system_error(std::make_error_code(cause)); }

class RoutedFiles final : public FileSystem {
 public:
  RoutedFiles(FileSystem& mounted, OpenBucket open, double patience)
      : mounted_(mounted), open_(std::move(open)), patience_(patience) {}

  std::unique_ptr<File> open(const Path& path) override {
    if (!is_address(path)) return mounted_.open(path);
    const auto [clients, key] = locate(path);
    auto object = find_object(*clients->reading, key);
    if (!object) refuse(std::errc::no_such_file_or_directory);
    return open_object(*clients->reading, std::move(*object));
  }

  std::unique_ptr<File> create(const Path& path, IfTaken if_taken, std::uint64_t bytes) override {
    if (!is_address(path)) return mounted_.create(path, if_taken, bytes);
    const auto [clients, key] = locate(path);
    return create_object(clients->writing, key, if_taken, bytes);
  }

  std::unique_ptr<File> lock(const Path& path) override {
    if (is_address(path)) refuse(std::errc::not_supported);
    return mounted_.lock(path);
  }

  std::optional<bool> is_locked(const Path& path) override {
    return is_address(path) ? std::nullopt : mounted_.is_locked(path);
  }

  FileKind kind(const Path& path, Links links) override {
    if (!is_address(path)) return mounted_.kind(path, links);
    const auto [clients, key] = locate(path);
    if (key.empty()) return FileKind::folder;
    if (!clients->reading->list(key + '/').empty()) return FileKind::folder;
    return find_object(*clients->reading, key) ? FileKind::file : FileKind::absent;
  }

  std::vector<std::string> list(const Path& folder) override {
    if (!is_address(folder)) return mounted_.list(folder);
    const auto [clients, key] = locate(folder);
    const auto prefix = key.empty() ? key : key + '/';
    std::set<std::string> children;
    for (const auto& object : clients->reading->list(prefix)) {
      const auto rest = object.key.substr(prefix.size());
      children.insert(rest.substr(0, rest.find('/')));
    }
    return {children.begin(), children.end()};
  }

  void make_folder(const Path& folder) override {
    if (!is_address(folder)) mounted_.make_folder(folder);
  }

  void make_private_folder(const Path& folder) override {
    if (!is_address(folder)) mounted_.make_private_folder(folder);
  }

  void sync_folder(const Path& folder) override {
    if (!is_address(folder)) mounted_.sync_folder(folder);
  }

  void rename(const Path& from, const Path& to, IfTaken if_taken) override {
    if (is_address(from) || is_address(to)) refuse(std::errc::not_supported);
    mounted_.rename(from, to, if_taken);
  }

  void remove(const Path& path) override {
    if (!is_address(path)) {
      mounted_.remove(path);
      return;
    }
    const auto [clients, key] = locate(path);
    clients->writing.remove(std::span(&key, 1));
  }

  MountHabits habits(const Path& path) override {
    return is_address(path) ? MountHabits{} : mounted_.habits(path);
  }

 private:
  struct Clients {
    explicit Clients(std::shared_ptr<Bucket> bucket) : reading(std::move(bucket)) {}

    std::shared_ptr<Bucket> reading;
    PatientBucket writing{reading};
  };

  /// The path's bucket, and its key there.
  std::pair<Clients*, std::string> locate(const Path& path) {
    auto text = path.native();
    while (text.ends_with('/')) text.pop_back();
    const auto root = text.substr(0, text.find('/', names::bucket_scheme.size()));
    const std::scoped_lock guard(mutex_);
    if (!clients_.contains(root))
      clients_.try_emplace(root, open_(root)).first->second.writing.set_patience(patience_);
    return {&clients_.at(root), text.substr(std::min(root.size() + 1, text.size()))};
  }

  FileSystem& mounted_;
  OpenBucket open_;
  double patience_;
  std::mutex mutex_;
  std::map<std::string, Clients> clients_;
};

}  // namespace

std::unique_ptr<FileSystem> route_addresses(FileSystem& mounted, OpenBucket open, double patience) {
  return std::make_unique<RoutedFiles>(mounted, std::move(open), patience);
}

FileSystem& files_and_buckets() {
  static auto* const files = new RoutedFiles(system_files(), open_bucket, 0);  // Never destroyed.
  return *files;
}

}  // namespace stepkeep
