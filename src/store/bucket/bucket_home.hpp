#pragma once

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

  /// Lists the prefix afresh, unless it is locked.
  Catalog catalog() override;
  void lock(CommitMode mode, Purpose purpose) override;
  void unlock() override;
  /// Throws Error{locked}, as the calls below do, if another job has become the owner.
  void prepare_to_write() override;

  Staged stage(const Entry& entry, PublishMode mode) override;
  void publish(const Path& staged, Entry entry, PublishMode mode) override;
  void clean_up_after(const std::string& name, PublishMode mode) override;
  void abandon(const Path& staged) noexcept override;

  void remove(const History& entries) override;
  void set_aside(const std::string& name, const std::string& reason) override;
  void restore_set_aside(const Rollback& undo) override;
  void write_journal(Journal journal) override;
  void write_pointer(const std::string& pointer, const Entry& latest) override;
  void mark_final(const std::string& id) override;

 private:
  void become_owner();
  void require_owner();
  Catalog known();

  BucketTier objects_;
  RetryingBucket& bucket_ = objects_.bucket();
  double patience_;
  Listener report_;
  std::string owner_id_;  ///< Empty unless this job has become the owner.
  std::string pointer_text_;
};

}  // namespace stepkeep
