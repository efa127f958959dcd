#include "io/object_file.hpp"

#include <algorithm>
#include <mutex>
#include <optional>

namespace stepkeep {
namespace {

constexpr std::uint64_t request_bytes = 8 << 20;

[[noreturn]] void refuse() {
  throw std::system_error(std::make_error_code(std::errc::bad_file_descriptor));
}

/// A request costs much the same for a few bytes as for a few megabytes, so small reads that follow
/// each other are served from a window, which doubles.
class ObjectReader final : public File {
 public:
  ObjectReader(Bucket& bucket, Bucket::Object object, std::string contents)
      : bucket_(bucket), object_(std::move(object)), window_(std::move(contents)) {}

  std::size_t read(std::uint64_t offset, std::span<std::byte> out) override {
    if (offset >= object_.bytes) return 0;
    out = out.first(std::min({out.size(), object_.bytes - offset, request_bytes}));
    if (out.size() >= request_bytes / 8) {
      bucket_.read(object_.key, offset, out);
      return out.size();
    }
    const std::scoped_lock guard(mutex_);
    if (offset < begin_ || offset >= begin_ + window_.size()) move_window(offset, out.size());
    const auto count =
        window_.copy(reinterpret_cast<char*>(out.data()), out.size(), offset - begin_);
    if (offset + count == object_.bytes) std::string().swap(window_);
    return count;
  }
  std::size_t write(std::span<const std::byte>) override { refuse(); }
  std::uint64_t size() override { return object_.bytes; }
  void sync() override {}
  void close() override {}

 private:
  void move_window(std::uint64_t offset, std::uint64_t wanted) {
    constexpr std::uint64_t least = 64 << 10;
    auto next = std::exchange(window_, {});
    const auto ahead = offset == begin_ + next.size() ? 2 * next.size() : 0;
    next.resize(
        std::min({std::max({wanted, least, ahead}), request_bytes, object_.bytes - offset}));
    bucket_.read(object_.key, offset, std::as_writable_bytes(std::span(next)));
    window_ = std::move(next);
    begin_ = offset;
  }

  Bucket& bucket_;
  Bucket::Object object_;
  std::mutex mutex_;
  std::string window_;
  std::uint64_t begin_ = 0;
};

/// All parts but the last have one size, as some stores demand. An upload that is left unfinished
/// is for its folder's tier to abort.
class ObjectWriter final : public File {
 public:
  ObjectWriter(Bucket& bucket, std::string key, IfTaken if_taken, std::uint64_t expected_bytes)
      : bucket_(bucket),
        key_(std::move(key)),
        if_taken_(if_taken),
        part_bytes_((expected_bytes / (request_bytes * Bucket::most_parts) + 1) * request_bytes) {}

  std::size_t write(std::span<const std::byte> in) override {
    in = in.first(std::min(in.size(), part_bytes_ - held_.size()));
    if (in.size() == part_bytes_) {
      send_part(in);
      return in.size();
    }
    held_.reserve(held_.empty() ? in.size() : part_bytes_);
    held_.insert(held_.end(), in.begin(), in.end());
    if (held_.size() == part_bytes_) {
      send_part(held_);
      held_.clear();
    }
    return in.size();
  }
  void sync() override {
    if (std::exchange(is_finished_, true)) return;
    if (!upload_) {
      bucket_.write(key_, held_, if_taken_);
      return;
    }
    const auto upload = *upload_;
    if (!held_.empty()) send_part(held_);
    bucket_.finish_upload(upload, receipts_);
  }
  void close() override { sync(); }
  std::size_t read(std::uint64_t, std::span<std::byte>) override { refuse(); }
  std::uint64_t size() override { refuse(); }

 private:
  void send_part(std::span<const std::byte> part) {
    const auto& upload = upload_ ? *upload_ : upload_.emplace(bucket_.begin_upload(key_));
    receipts_.push_back(bucket_.write_part(upload, receipts_.size(), part));
  }

  Bucket& bucket_;
  std::string key_;
  IfTaken if_taken_;
  std::size_t part_bytes_;
  std::vector<std::byte> held_;
  std::optional<Bucket::Upload> upload_;
  std::vector<std::string> receipts_;
  bool is_finished_ = false;
};

}  // namespace

std::unique_ptr<File> open_object(Bucket& bucket, Bucket::Object object, std::string contents) {
  return std::make_unique<ObjectReader>(bucket, std::move(object), std::move(contents));
}

std::unique_ptr<File> create_object(Bucket& bucket, std::string key, IfTaken if_taken,
                                    std::uint64_t expected_bytes) {
  return std::make_unique<ObjectWriter>(bucket, std::move(key), if_taken, expected_bytes);
}

}  // namespace stepkeep
