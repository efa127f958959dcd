#pragma once

#include "store/bucket/bucket_tier.hpp"
#include "store/home_tier.hpp"

namespace stepkeep {

/// A prefix in a bucket as a run's home.
class BucketHome final : public HomeTier {
 public:
  /// Once it has taken over, it outwaits a busy server for `patience` seconds.
  BucketHome(std::unique_ptr<Bucket> bucket, const Path& address, double patience, Fence fence,
             Listener report);

  /// Lists the prefix afresh, unless it is locked.
  Catalog catalog() override;
  void lock(CommitMode mode, Purpose purpose) override;
  void unlock() override;
  std::optional<Ownership::Place> shared_place() override { return objects_.place(); }
  void require_fit() override { objects_.require_fit(); }
  void take_over() override;
  void prepare_to_write() override;

  Staged stage(const Entry& entry, PublishMode mode) override;
  void publish(const Path& staged, Entry entry, PublishMode mode) override;
  void clean_up_after(const std::string& name, PublishMode mode) override;
  void abandon(const Path& staged) noexcept override;

  void remove(const History& entries) override;
  void shed(const Shedding& plan) override;
  void set_aside(const std::string& name, const std::string& reason) override;
  void restore_set_aside(Journal journal) override;
  Path add_export(Disk source, const Entry& entry) override {
    return objects_.add_export(source, entry);
  }
  void write_journal(Journal journal) override;
  void write_pointer(const std::string& pointer, const Entry& latest) override;
  void mark_final(const std::string& id) override;

 private:
  Catalog known();

  BucketTier objects_;
  RetryingBucket& bucket_ = objects_.bucket();
  double patience_;
  Listener report_;
  std::string pointer_text_;
};

}  // namespace stepkeep
