#pragma once

#include <mutex>

#include "store/bucket/bucket_files.hpp"
#include "store/tier.hpp"

namespace stepkeep {

/// A prefix in a bucket. A checkpoint's folder there is claimed by a conditional write, filled, and
/// committed by another, of SHA256SUMS. No object in it is ever replaced.
///
/// Only `refresh` lists the whole prefix. After that, the tier keeps track of its own changes, and
/// learns of another job's from the index, which every commit rewrites. `refresh` and the calls
/// that write may come from different threads.
class BucketTier final : public Tier {
 public:
  /// `number` is its entries' `tier`.
  BucketTier(std::shared_ptr<Bucket> bucket, const Path& address, std::size_t number = 0)
      : Tier(address), bucket_(std::move(bucket)), number_(number), files_(*bucket_, address) {}

  void refresh() override;
  Disk files() override { return Disk(files_); }
  /// Each entry has the name that it has in a run folder.
  Catalog catalog() override;
  std::string final_id() override { return files_.final_id(); }
  void read_part(const Path& file, std::uint64_t offset, std::span<std::byte> out) override;
  void set_cancelled(bool on) noexcept override { bucket_->set_cancelled(on); }

  /// Throws Error{already_exists} if another job has committed since `refresh`.
  void prepare_to_write() override;
  /// The folder of that name, or a spare one if that is taken.
  Path stage(const Entry& entry, PublishMode mode) override;
  std::unique_ptr<IncomingFile> receive(const Path& file) override;
  void publish(const Path& staged, Entry entry, PublishMode mode) override;
  void remove(const History& entries) override;
  void write_journal(Journal journal) override;
  void mark_final(const std::string& id) override;

  /// Copies an export of `source` into exports/, and returns its address there. That is empty if
  /// the bucket has it already.
  Path add_export(Tier& source, const Entry& entry);
  /// For a job that starts: keeps each upload that is begun from ever being committed, as its job
  /// may have been preempted with requests under way. The folder's name is not used again.
  void close_unfinished();
  /// Deletes what the given runs have staged and never published. None means any run.
  void remove_unpublished(const std::set<std::string>& run_ids);

 private:
  template <class Change>
  void changing(const Change& change);
  void check_for_other_jobs();
  Catalog read_listing();
  void store(Catalog catalog);
  [[nodiscard]] std::string key_of(const Path& path) const {
    return path.lexically_relative(address());
  }
  /// The start of a small object in a folder, or an empty string.
  [[nodiscard]] std::string read_note(const std::string& folder, std::string_view name) const;
  void abort_uploads_into(const std::string& folder);
  void remove_folder(const std::string& folder);

  std::shared_ptr<Bucket> bucket_;
  std::size_t number_;

  std::mutex listing_mutex_;  ///< Held during requests.
  BucketFiles files_;
  std::set<std::string> known_ids_;  ///< There at a `refresh`, or staged here.
  std::set<std::string> closed_;     ///< By this job. Their marks stay until it finishes.
  bool needs_listing_ = false;       ///< A change has failed, or an upload was never published.

  std::mutex catalog_mutex_;
  Catalog catalog_;
};

}  // namespace stepkeep
