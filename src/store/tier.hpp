#pragma once

#include <memory>
#include <span>

#include "base/interrupt.hpp"
#include "io/environment.hpp"
#include "policy/resume.hpp"
#include "store/catalog.hpp"

namespace stepkeep {

/// One of the pieces in which a file is copied.
struct FilePart {
  std::size_t index = 0;
  std::size_t count = 0;
  std::uint64_t file_bytes = 0;
  std::span<const std::byte> bytes{};
};

/// A file that is being copied into a tier. It is durable once both calls have had every part.
class IncomingFile {
 public:
  virtual ~IncomingFile() = default;
  /// Gets the parts one at a time, in order.
  virtual void write_in_order(const FilePart& /*part*/) {}
  /// Gets each part after that, on several threads at once.
  virtual void write_in_parallel(const FilePart& /*part*/) {}
};

/// A place that holds checkpoints: a folder, or a prefix in a bucket.
class Tier {
 public:
  Tier(const Tier&) = delete;
  Tier& operator=(const Tier&) = delete;
  virtual ~Tier() = default;

  /// The folder's path, or "s3://bucket/prefix". The paths of its entries start with it.
  [[nodiscard]] const Path& address() const { return address_; }

  // Reading, which needs no lock.

  /// Looks at the tier afresh, for `files` and `catalog` to go by.
  virtual void refresh() {}
  virtual Disk files() = 0;
  /// Safe from any thread, and makes no request.
  virtual Catalog catalog() = 0;
  /// The id of the checkpoint with which the run has finished, or an empty string.
  virtual std::string final_id() = 0;
  /// Whether a process is its writer now, or empty if that cannot be known, as in a bucket.
  virtual std::optional<bool> has_writer() { return std::nullopt; }
  /// Safe from any thread.
  virtual void read_part(const Path& file, std::uint64_t offset, std::span<std::byte> out) = 0;
  /// While this is on, calls that wait for a server fail within about a second.
  virtual void set_cancelled(bool /*on*/) noexcept {}

  /// Runs `work` on another thread, so that this one can answer an interrupt by cancelling it.
  void interruptibly(const Interrupt& interrupt, const std::function<void()>& work);

  // Writing. One thread at a time may do it, apart from `receive`.

  /// Comes before each change. Catches up with what others have done, or a failed call has left.
  virtual void prepare_to_write() = 0;
  /// Returns the folder in which to write the files of `entry`.
  virtual Path stage(const Entry& entry, PublishMode mode) = 0;
  /// For a file in that folder, on any rank.
  virtual std::unique_ptr<IncomingFile> receive(const Path& file) = 0;
  /// Makes the checkpoint visible, whole. Once this returns, it survives a power cut.
  virtual void publish(const Path& staged, Entry entry, PublishMode mode) = 0;
  /// Deletes checkpoints. Of the live ones, only `Repository::prune` decides which.
  virtual void remove(const History& entries) = 0;
  virtual void write_journal(Journal journal) = 0;
  /// Sets `final_id`.
  virtual void mark_final(const std::string& id) = 0;

 protected:
  explicit Tier(Path address) : address_(std::move(address)) {}

 private:
  Path address_;
};

/// The tier at a path or an address, for reading. It has not been refreshed.
std::unique_ptr<Tier> open_tier(const std::string& typed, const Environment& environment = {});

}  // namespace stepkeep
