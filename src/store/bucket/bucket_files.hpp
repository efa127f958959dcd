#pragma once

#include <map>
#include <set>

#include <mutex>
#include <ranges>
#include "io/bucket.hpp"
#include "store/catalog.hpp"

namespace stepkeep {

/// A bucket as a file system that can only be read, so that all that reads a run folder can read a
/// mirror. Paths start with the bucket's address. Uploads that are not committed do not show.
class BucketFiles final : public FileSystem {
 public:
  BucketFiles(Bucket& bucket, Path address) : bucket_(bucket), address_(std::move(address)) {}

  /// Lists the objects whose keys start with `prefix` afresh. The other calls go by the listings so
  /// far. Only those of a FileSystem may run meanwhile.
  void refresh(const std::string& prefix = "");
  /// Whether a new listing of `prefix` would show a difference.
  bool has_changed(const std::string& prefix);
  /// Drops a folder, which has been deleted, from the listing.
  void forget(const std::string& folder);
  /// Writes the bucket's index from the listing. It differs each time, which tells other jobs that
  /// the bucket has changed.
  void write_index(const std::string& final_id);
  /// What the index says of that.
  [[nodiscard]] const std::string& final_id() const { return final_id_; }

  /// The objects in a top-level folder, hidden or not.
  [[nodiscard]] std::vector<Bucket::Object> objects_in(const std::string& folder) const;
  /// The top-level folders that are begun and not committed.
  [[nodiscard]] const std::set<std::string>& unfinished() const { return unfinished_; }
  /// Whether its SHA256SUMS has the size of `names::closed_mark`.
  [[nodiscard]] bool is_closed(const std::string& folder) const;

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
  struct Listed {
    Bucket::Object object;
    std::string contents{};  ///< Of a small file, kept for as long as its version is.
  };

  [[noreturn]] static void refuse();
  using Listing = std::map<std::string, Listed>;

  [[nodiscard]] std::ranges::subrange<Listing::const_iterator> starting_with(
      const std::string& prefix) const;
  void relist(const std::string& prefix);
  void read_index();
  void read_small_files();
  [[nodiscard]] std::string key_of(const Path& path) const;
  [[nodiscard]] bool is_hidden(const std::string& key) const;

  Bucket& bucket_;
  Path address_;
  std::recursive_mutex mutex_;
  Listing listed_;
  std::string index_version_;  ///< Of the index that was last read or written.
  std::string final_id_;
  std::set<std::string> unfinished_;
};

}  // namespace stepkeep
