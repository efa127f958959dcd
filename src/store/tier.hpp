#pragma once

#include <memory>

#include "base/interrupt.hpp"
#include "io/environment.hpp"
#include "policy/resume.hpp"
#include "store/catalog.hpp"

namespace stepkeep {

/// A place that holds checkpoints, for reading: a folder, or a prefix in a bucket.
class Tier {
 public:
  Tier(const Tier&) = delete;
  Tier& operator=(const Tier&) = delete;
  virtual ~Tier() = default;

  /// The folder's path, or "s3://bucket/prefix". The paths of its entries start with it.
  [[nodiscard]] const Path& address() const { return address_; }

  /// Looks at the tier afresh, for `files` and `catalog` to go by.
  virtual void refresh() {}
  virtual Disk files() = 0;
  /// Safe from any thread, and makes no request.
  virtual Catalog catalog() = 0;
  /// The id of the checkpoint with which the run has finished, or an empty string.
  virtual std::string final_id() = 0;
  /// A text that changes with each rollback and each metric that comes after its save. It is as the
  /// tier is now, and reads no checkpoint.
  virtual std::string revision();
  /// While this is on, calls that wait for a server fail within about a second.
  virtual void set_cancelled(bool /*on*/) noexcept {}

  /// Runs `work` on another thread, so that this one can answer an interrupt by cancelling it.
  void interruptibly(const Interrupt& interrupt, const std::function<void()>& work);

 protected:
  explicit Tier(Path address) : address_(std::move(address)) {}

 private:
  Path address_;
};

/// The tier at a path or an address, for reading. It has not been refreshed.
std::unique_ptr<Tier> open_tier(const std::string& typed, const Environment& environment = {});

}  // namespace stepkeep
