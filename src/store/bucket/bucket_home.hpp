#pragma once

#include "io/patient_bucket.hpp"
#include "store/bucket/bucket_tier.hpp"
#include "store/home_tier.hpp"

namespace stepkeep {

/// A prefix in a bucket as a run's home.
///
/// Nothing there can tell a dead job from a live one, so the job that starts last owns the run.
/// It writes its id as the owner's, and then closes each upload that it finds begun. A job
/// looks at the owner after it has begun an upload. So either the earlier job sees that it has been
/// replaced, or its commit is refused.
class BucketHome final : public HomeTier {
 public:
  /// Once it is locked, it outwaits a busy server for `patience` seconds.
  BucketHome(std::unique_ptr<Bucket> bucket, const Path& address, double patience, Listener report);

  Disk files() override { return objects_.files(); }
  /// Lists the prefix afresh, unless it is locked.
  Catalog catalog() override;
  std::string final_id() override { return objects_.final_id(); }
  void read_part(const Path& file, std::uint64_t offset, std::span<std::byte> out) override {
    objects_.read_part(file, offset, out);
  }

  /// Throws Error{locked}, as the calls below do, if another job has become the owner.
  void prepare_to_write() override;
  Path stage(const Entry& entry, PublishMode mode) override;
  std::unique_ptr<IncomingFile> receive(const Path& file) override {
    return objects_.receive(file);
  }
  void publish(const Path& staged, Entry entry, PublishMode mode) override;
  void remove(const History& entries) override;
  void write_journal(Journal journal) override;
  void mark_final(const std::string& id) override;

  void lock(CommitMode mode, Purpose purpose) override;
  void unlock() override;
  [[nodiscard]] bool is_locked() const override { return is_locked_; }
  [[nodiscard]] bool is_mounted() const override { return false; }
  [[nodiscard]] bool can_replace() const override { return true; }
  /// A checkpoint whose name is taken gets a spare folder.
  [[nodiscard]] bool is_foreign(const std::string& /*name*/) const override { return false; }
  [[nodiscard]] Path destination_of(const Path& staged,
                                    const std::string& /*name*/) const override {
    return staged;
  }
  void abandon(const Path& staged) noexcept override;
  void remove_replaced(const std::string& name) override;
  void set_aside(const std::string& name, const std::string& reason) override;
  void restore_set_aside(const Rollback& undo) override;
  void write_pointer(const std::string& pointer, const Entry& latest) override;

 private:
  void become_owner();
  void require_owner();
  Catalog known();

  std::shared_ptr<PatientBucket> bucket_;
  BucketTier objects_;
  double patience_;
  Listener report_;
  std::atomic<bool> is_locked_ = false;
  std::string owner_id_;  ///< Empty unless this job has become the owner.
  std::string pointer_text_;
};

}  // namespace stepkeep
