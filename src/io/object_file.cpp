#include "io/object_file.hpp"

#include <algorithm>
#include <atomic>
#include <deque>
#include <optional>

#include "base/fail.hpp"
#include "base/locked.hpp"
#include "base/parallel.hpp"

namespace stepkeep {
namespace {

constexpr std::uint64_t request_bytes = 8 << 20;

[[noreturn]] void refuse() {
  throw std::system_error(std::make_error_code(std::errc::bad_file_descriptor));
}

std::uint64_t part_bytes_for(std::uint64_t object_bytes) {
  return (object_bytes / (request_bytes * Bucket::most_parts) + 1) * request_bytes;
}

struct Window {
  std::uint64_t begin = 0;
  std::string held;
};

/// A request costs much the same for a few bytes as for a few megabytes, so small reads that follow
/// each other are served from a window, which doubles.
class ObjectReader final : public File {
 public:
  ObjectReader(BucketReader& bucket, std::string key, std::uint64_t bytes)
      : bucket_(bucket), key_(std::move(key)), bytes_(bytes) {}

  std::size_t read(std::uint64_t offset, std::span<std::byte> out) override {
    if (offset >= bytes_) return 0;
    out = out.first(std::min({out.size(), bytes_ - offset, 2 * request_bytes}));
    if (out.size() >= request_bytes / 8) {
      bucket_.read(key_, offset, out);
      return out.size();
    }
    const auto window = window_.lock();
    auto& [begin, held] = *window;
    if (offset < begin || offset >= begin + held.size()) move(*window, offset, out.size());
    const auto count = held.copy(reinterpret_cast<char*>(out.data()), out.size(), offset - begin);
    if (offset + count == bytes_) std::string().swap(held);
    return count;
  }
  std::size_t write(std::span<const std::byte>) override { refuse(); }
  std::uint64_t size() override { return bytes_; }
  void sync() override {}
  void close() override {}

 private:
  void move(Window& window, std::uint64_t offset, std::uint64_t wanted) {
    constexpr std::uint64_t least = 64 << 10;
    auto next = std::exchange(window.held, {});
    const auto ahead = offset == window.begin + next.size() ? 2 * next.size() : 0;
    next.resize(std::min({std::max({wanted, least, ahead}), request_bytes, bytes_ - offset}));
    bucket_.read(key_, offset, std::as_writable_bytes(std::span(next)));
    window = {offset, std::move(next)};
  }

  BucketReader& bucket_;
  std::string key_;
  std::uint64_t bytes_;
  Locked<Window> window_;
};

/// All parts but the last have one size, as some stores demand. An upload that is left unfinished
/// is for its folder's tier to abort.
class ObjectWriter final : public File {
 public:
  ObjectWriter(Bucket& bucket, std::string key, IfTaken if_taken, std::uint64_t expected_bytes,
               std::string original)
      : bucket_(bucket),
        key_(std::move(key)),
        if_taken_(if_taken),
        expected_bytes_(expected_bytes),
        part_bytes_(part_bytes_for(expected_bytes)),
        original_(std::move(original)) {}

  std::size_t write(std::span<const std::byte> in) override {
    if (if_taken_ == IfTaken::overwrite) {  // An upload in parts never replaces an object.
      held_.insert(held_.end(), in.begin(), in.end());
      return in.size();
    }
    in = in.first(std::min(in.size(), part_bytes_ - held_.size()));
    if (in.size() == part_bytes_) {
      queue_part(in)();
      return in.size();
    }
    held_.reserve(held_.empty() ? in.size() : part_bytes_);
    held_.insert(held_.end(), in.begin(), in.end());
    if (held_.size() == part_bytes_) {
      queue_part(held_)();
      held_.clear();
    }
    return in.size();
  }
  std::function<void()> queue_part(std::span<const std::byte> part) override {
    if (!upload_ && !is_copying_ && part.size() == expected_bytes_) {
      is_finished_ = true;
      return [this, part] { bucket_.write(key_, part, if_taken_); };
    }
    const auto& upload = upload_ ? *upload_ : upload_.emplace(bucket_.begin_upload(key_));
    const auto index = receipts_.size();
    const auto offset = std::exchange(queued_bytes_, queued_bytes_ + part.size());
    return [this, &upload, index, offset, part, &receipt = receipts_.emplace_back()] {
      if (is_copying_) {
        best_effort([&] {
          receipt = bucket_.copy_part(upload, index, {original_, offset, part.size()}, part);
        });
      }
      if (!receipt.empty()) return;
      is_copying_ = false;
      receipt = bucket_.write_part(upload, index, part);
    };
  }
  void sync() override {
    if (std::exchange(is_finished_, true)) return;
    if ((upload_ || is_copying_) && !held_.empty()) queue_part(held_)();
    if (upload_) {
      bucket_.finish_upload(*upload_, std::vector(receipts_.begin(), receipts_.end()));
    } else {
      bucket_.write(key_, held_, if_taken_);
    }
  }
  void close() override { sync(); }
  std::size_t read(std::uint64_t, std::span<std::byte>) override { refuse(); }
  std::uint64_t size() override { refuse(); }

 private:
  Bucket& bucket_;
  std::string key_;
  IfTaken if_taken_;
  std::uint64_t expected_bytes_;
  std::size_t part_bytes_;
  std::string original_;
  std::atomic<bool> is_copying_ = !original_.empty();
  std::uint64_t queued_bytes_ = 0;
  std::vector<std::byte> held_;
  std::optional<Bucket::Upload> upload_;
  std::deque<std::string> receipts_;  ///< A part that is under way holds a reference to its own.
  bool is_finished_ = false;
};

}  // namespace

std::unique_ptr<File> open_object(BucketReader& bucket, std::string key, std::uint64_t bytes) {
  return std::make_unique<ObjectReader>(bucket, std::move(key), bytes);
}

std::unique_ptr<File> create_object(Bucket& bucket, std::string key, IfTaken if_taken,
                                    std::uint64_t expected_bytes, std::string original) {
  return std::make_unique<ObjectWriter>(bucket, std::move(key), if_taken, expected_bytes,
                                        std::move(original));
}

bool copy_object(Bucket& bucket, const std::string& from, const std::string& to,
                 std::uint64_t bytes) {
  constexpr std::size_t parts_at_once = 4;
  const auto upload = bucket.begin_upload(to);
  const auto size = part_bytes_for(bytes);
  std::vector<std::string> receipts((bytes + size - 1) / size);
  bool has_parts = false;
  try {
    parallel_for(receipts.size(), parts_at_once, [&](std::size_t index) {
      const auto offset = index * size;
      receipts[index] =
          bucket.copy_part(upload, index, {from, offset, std::min(size, bytes - offset)}, {});
    });
    has_parts = true;
    bucket.finish_upload(upload, receipts);
    return true;
  } catch (const Error& error) {
    if (has_parts && is_transient(error)) throw;  // The object may exist by now.
  }
  try {
    bucket.abort_upload(upload);
  } catch (const Error& error) {
    if (is_transient(error)) throw;  // A role may lack the right.
  }
  return false;
}

}  // namespace stepkeep
