#pragma once

#include <map>
#include <ranges>
#include <set>

#include "base/locked.hpp"
#include "io/bucket.hpp"

namespace stepkeep {

/// What a run's prefix held when it was last listed, with the contents of its manifests, checksums
/// and journal. As a reader it makes no request for those, and hides uploads that are not
/// committed. Safe from any thread.
class BucketListing final : public BucketReader {
 public:
  explicit BucketListing(Bucket& bucket) : bucket_(bucket) {}

  std::vector<Object> list(const std::string& prefix) override;
  void read(const std::string& key, std::uint64_t offset, std::span<std::byte> out) override;

  /// Lists the objects whose keys start with `prefix` afresh.
  void refresh(const std::string& prefix = "");
  /// Whether a new listing of `prefix` would show a difference.
  bool has_changed(const std::string& prefix);
  /// Drops a folder, which has been deleted, from the listing.
  void forget(const std::string& folder);
  /// Writes the bucket's index from the listing. It differs each time, which tells other jobs that
  /// the bucket has changed.
  void write_index(const std::string& final_id);
  /// The id of the checkpoint with which, by the index, the run has finished.
  [[nodiscard]] std::string final_id() const { return known_.lock()->final_id; }

  /// The objects in a folder, hidden or not.
  [[nodiscard]] std::vector<Object> objects_in(const std::string& folder) const;
  /// The top-level folders that are claimed and not committed, or closed.
  [[nodiscard]] std::set<std::string> unfinished() const;
  /// Those that are committed and have that file, such as a claim which their job has left.
  [[nodiscard]] std::set<std::string> committed_with(std::string_view file) const;
  /// The key of the object whose arrival commits the folder.
  [[nodiscard]] std::string commit_key(const std::string& folder) const;
  /// Whether the folder's commit file has the size of `names::closed_mark`.
  [[nodiscard]] bool is_closed(const std::string& folder) const {
    return known_.lock()->is_closed(folder);
  }

 private:
  struct Listed {
    Object object;
    std::string contents{};  ///< Of a small file, kept for as long as its version is.
  };
  using Objects = std::map<std::string, Listed>;
  struct Known {
    [[nodiscard]] std::ranges::subrange<Objects::const_iterator> starting_with(
        const std::string& prefix) const;
    [[nodiscard]] const Listed* find(const std::string& folder, std::string_view file) const;
    [[nodiscard]] std::set<std::string> folders() const;
    [[nodiscard]] std::string_view commit_file(const std::string& folder) const;
    [[nodiscard]] const Listed* find_commit(const std::string& folder) const {
      return find(folder, commit_file(folder));
    }
    [[nodiscard]] bool is_closed(const std::string& folder) const;
    [[nodiscard]] bool is_unfinished(const std::string& folder) const;
    /// Whether both small files of a checkpoint are known, and agree.
    [[nodiscard]] bool is_verified(const std::string& folder) const;

    Objects objects;
    std::set<std::string> hidden;  ///< Folders. The empty name stands for the prefix itself.
    std::string index_version;     ///< Of the index that was last read.
    std::string final_id;
  };

  std::string fetch(const Object& object);
  std::string fetch_until_steady(const Object& object);
  void relist(Known& known, const std::string& prefix);
  void read_index(Known& known);
  void read_small_files(Known& known);

  Bucket& bucket_;
  Locked<Known> known_;
};

}  // namespace stepkeep
