#pragma once

#include "io/bucket_files.hpp"
#include "io/retrying_bucket.hpp"
#include "store/bucket/bucket_listing.hpp"
#include "store/checkpoint/shed.hpp"
#include "store/ownership.hpp"
#include "store/tier.hpp"

namespace stepkeep {

/// A prefix in a bucket. A checkpoint's folder there is claimed by a conditional write, filled, and
/// committed by another, of its commit file. The claim then goes. Only shedding replaces
/// an object in it.
///
/// Only `refresh` lists the whole prefix. After that, the tier keeps track of its own changes, and
/// learns of another job's from the index, which every commit rewrites. Safe from any thread.
class BucketTier final : public Tier {
 public:
  /// `number` is its entries' `tier`. `fence` comes before each change.
  BucketTier(
      std::unique_ptr<Bucket> bucket, const Path& address, std::size_t number = 0,
      Fence fence = [] {})
      : Tier(address), bucket_(std::move(bucket)), number_(number), fence_(std::move(fence)) {}

  void refresh() override { refresh(*changes_.lock()); }
  /// Uploads that are not committed do not show.
  Disk files() override { return Disk(files_); }
  /// Each entry has the name that it has in a run folder.
  Catalog catalog() override { return catalog_.get(); }
  std::string final_id() override { return listing_.final_id(); }
  /// It also changes with each commit, which here may leave others behind with no further trace.
  std::string revision() override;
  void set_cancelled(bool on) noexcept override { bucket_.set_cancelled(on); }
  RetryingBucket& bucket() { return bucket_; }

  Ownership::Place place();
  /// Throws unless the store refuses a conditional write to a key that is taken.
  void require_fit();
  /// For the run's new owner: lists the prefix, and keeps each upload that is begun from ever being
  /// committed, as its job may have requests under way. The folder's name is not used again.
  void take_over();

  /// Catches up with what others have done, or a failed call has left.
  void prepare_to_write();
  /// Claims the folder of the entry's name, or a spare one if that is taken.
  Path stage(const Entry& entry);
  /// Makes the checkpoint visible, whole.
  void publish(const Path& staged, const Entry& entry);
  void remove(const History& entries);
  bool shed(const Shedding& plan);
  void write_journal(Journal journal);
  void write_pointer(const std::string& name, std::string_view text);
  /// Sets `final_id`.
  void mark_final(const std::string& id);

  /// Copies an export from `source` into exports/, and returns its address there. That is empty if
  /// the bucket has it already.
  Path add_export(Disk source, const Entry& entry);
  /// For the run's owner: deletes what has been staged and never published, or half deleted,
  /// and ends what is half shed.
  void remove_unpublished();

 private:
  /// What this job has done to the bucket. Each change holds its lock, also during requests.
  struct Changes {
    std::set<std::string> closed;  ///< Folders, whose marks stay until the job finishes.
    bool needs_listing = false;    ///< A change has failed, or an upload was never published.
  };

  template <class Change>
  void changing(Changes& changes, const Change& change);
  void refresh(Changes& changes);
  void close_unfinished();
  void remove_folder(const Changes& changes, const std::string& folder);
  Catalog read_listing();
  [[nodiscard]] std::string key_of(const Path& path) const {
    return path.lexically_relative(address());
  }
  /// The start of a small object, or an empty string.
  std::string read_note(const std::string& key);
  void abort_uploads_into(const std::string& folder);

  RetryingBucket bucket_;
  std::size_t number_;
  Fence fence_;
  BucketListing listing_{bucket_};
  BucketFiles files_{listing_, bucket_, address()};
  BucketFiles unlisted_files_{bucket_, bucket_, address()};
  Locked<Changes> changes_;
  Locked<Catalog> catalog_;
};

}  // namespace stepkeep
