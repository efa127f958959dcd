#pragma once

#include <memory>
#include <set>

#include "store/bucket_files.hpp"

namespace stepkeep {

/// The bucket's side of a mirror, for the main rank. One thread at a time may use it.
///
/// A checkpoint's folder there is claimed by a conditional write, filled, and committed by another,
/// of SHA256SUMS. No object in it is ever replaced.
class Remote {
 public:
  Remote(Bucket& bucket, const Path& address)
      : bucket_(bucket), address_(address), files_(bucket, address) {}

  /// Lists the bucket afresh. The other calls go by what this has seen.
  Catalog look();
  /// Whether a tidying call has touched the bucket since then.
  [[nodiscard]] bool has_tidied() const { return has_tidied_; }

  /// Returns the folder to upload `entry` into: that of its name, or a spare one if that is taken.
  std::string claim(const Entry& entry);
  /// Commits, unless an object is missing or the claim has been cleared. Only after a `look` that
  /// follows the upload.
  void commit(const Entry& entry, const std::string& folder);

  // Tidying.
  void write_journal(const Journal& journal);
  void remove(const Entry& entry);
  /// Removes the uploads that were never committed, if `is_abandoned` says so of their run's id.
  void clear_unfinished(const std::function<bool(const std::string& run_id)>& is_abandoned);

 private:
  [[nodiscard]] std::string read_claim(const std::string& folder) const;
  void remove_folder(const std::string& folder);

  Bucket& bucket_;
  Path address_;
  BucketFiles files_;
  bool has_tidied_ = false;
};

}  // namespace stepkeep
