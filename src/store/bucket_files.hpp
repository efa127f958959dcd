#pragma once

#include <map>
#include <set>

#include "store/bucket.hpp"
#include "store/catalog.hpp"

namespace stepkeep {

/// A bucket as a file system that can only be read, so that all that reads a run folder can read a
/// mirror. Paths start with the bucket's address. Uploads that are not committed do not show.
class BucketFiles final : public FileSystem {
 public:
  BucketFiles(Bucket& bucket, Path address) : bucket_(bucket), address_(std::move(address)) {}

  /// Lists the bucket. The other calls go by that list. Not while they run.
  void refresh();
  /// The checkpoints, each under the name that it has in the run folder.
  Catalog catalog();
  /// The objects in a top-level folder, hidden or not.
  [[nodiscard]] std::vector<Bucket::Object> objects_in(const std::string& folder) const;
  /// The top-level folders that are begun and not committed.
  [[nodiscard]] const std::set<std::string>& unfinished() const { return unfinished_; }

  std::unique_ptr<File> open(const Path& path) override;
  FileKind kind(const Path& path, Links links) override;
  std::vector<std::string> list(const Path& folder) override;

  std::unique_ptr<File> create(const Path&, IfTaken, std::uint64_t) override { refuse(); }
  std::unique_ptr<File> lock(const Path&) override { refuse(); }
  void make_folder(const Path&) override { refuse(); }
  void sync_folder(const Path&) override { refuse(); }
  void rename(const Path&, const Path&, IfTaken) override { refuse(); }
  void remove(const Path&) override { refuse(); }

 private:
  class ObjectFile;
  struct Listed {
    Bucket::Object object;
    std::string contents{};  ///< Of a small file, kept for as long as its version is.
  };

  [[noreturn]] static void refuse();
  void take_stock();
  [[nodiscard]] std::string key_of(const Path& path) const;
  [[nodiscard]] bool is_hidden(const std::string& key) const;

  Bucket& bucket_;
  Path address_;
  std::map<std::string, Listed> listed_;
  std::set<std::string> unfinished_;
};

}  // namespace stepkeep
