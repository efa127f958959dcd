#include "io/routed_files.hpp"

#include <map>

#include "base/locked.hpp"
#include "format/names.hpp"
#include "io/bucket_files.hpp"
#include "io/retrying_bucket.hpp"

namespace stepkeep {
namespace {

class RoutedFiles final : public FileSystem {
 public:
  RoutedFiles(FileSystem& mounted, OpenBucket open, double patience)
      : mounted_(mounted), open_(std::move(open)), patience_(patience) {}

  std::unique_ptr<File> open(const Path& path) override { return at(path).open(path); }
  std::unique_ptr<File> open_with_known_size(const Path& path, std::uint64_t bytes) override {
    return at(path).open_with_known_size(path, bytes);
  }
  std::unique_ptr<File> open_past_cache(const Path& path) override {
    return at(path).open_past_cache(path);
  }
  std::unique_ptr<File> create(const Path& path, IfTaken if_taken, std::uint64_t bytes) override {
    return at(path).create(path, if_taken, bytes);
  }
  std::unique_ptr<File> lock(const Path& path) override { return at(path).lock(path); }
  std::optional<bool> is_locked(const Path& path) override { return at(path).is_locked(path); }
  FileKind kind(const Path& path, Links links) override { return at(path).kind(path, links); }
  std::vector<std::string> list(const Path& folder) override { return at(folder).list(folder); }
  void make_folder(const Path& folder) override { at(folder).make_folder(folder); }
  void make_private_folder(const Path& folder) override { at(folder).make_private_folder(folder); }
  void sync_folder(const Path& folder) override { at(folder).sync_folder(folder); }
  void rename(const Path& from, const Path& to, IfTaken if_taken) override {
    if (&at(from) != &at(to))
      throw std::system_error(std::make_error_code(std::errc::not_supported));
    at(from).rename(from, to, if_taken);
  }
  Reuse reuse(const Path& path, std::uint64_t bytes) override {
    return at(path).reuse(path, bytes);
  }
  bool copy(const Path& from, const Path& to, std::uint64_t bytes) override {
    return at(to).copy(from, to, bytes);
  }
  std::unique_ptr<File> create_from(const Path& original, const Path& path,
                                    std::uint64_t bytes) override {
    return at(path).create_from(original, path, bytes);
  }
  void link(const Path& from, const Path& to) override { at(to).link(from, to); }
  bool is_same_file(const Path& left, const Path& right) override {
    return at(left).is_same_file(left, right);
  }
  void remove(const Path& path) override { at(path).remove(path); }
  MountHabits habits(const Path& path) override { return at(path).habits(path); }
  StorageTraits traits(const Path& path) override {
    return names::is_address(path) ? bucket_traits : mounted_.traits(path);  // It opens no client.
  }

 private:
  struct Route {
    Route(const std::shared_ptr<Bucket>& bucket, const Path& root, double patience)
        : reading(bucket), writing(bucket), files(reading, writing, root) {
      writing.set_patience(patience);
    }

    RetryingBucket reading;
    RetryingBucket writing;
    BucketFiles files;
  };

  FileSystem& at(const Path& path) {
    if (!names::is_address(path)) return mounted_;
    const auto& text = path.native();
    const auto root = text.substr(0, text.find('/', names::bucket_scheme.size()));
    const auto routes = routes_.lock();
    if (!routes->contains(root)) routes->try_emplace(root, open_(root), root, patience_);
    return routes->at(root).files;
  }

  FileSystem& mounted_;
  OpenBucket open_;
  double patience_;
  Locked<std::map<std::string, Route>> routes_;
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
