#pragma once

// A bucket for tests of the mirror's policy. tests/s3/ uses a real server.

#include <atomic>
#include <cmath>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "io/environment.hpp"
#include "support/basics.hpp"

namespace stepkeep::test {

struct Cloud {
  /// Gets a request's name and key, on any thread, with `mutex` held. It may throw.
  using Hook = std::function<void(std::string_view call, const std::string& key)>;

  void before_each_request(Hook hook) {
    const std::scoped_lock guard(mutex);
    before = std::move(hook);
  }

  std::size_t page_size = 1000;
  /// Whether the store replaces an object that it should refuse to, as some do.
  bool ignores_condition_of_writes = false;
  bool ignores_condition_of_uploads = false;
  Reuse reuse = Reuse::checked_parts;
  /// Off, so that each request is one of a call's.
  double owner_poll_seconds = INFINITY;
  std::atomic<bool> is_down = false;
  /// While this is set, writes of tensors wait, and count themselves.
  std::atomic<bool> is_slow = false;
  std::atomic<int> waiting = 0;
  std::atomic<std::size_t> bytes_read = 0;
  std::atomic<std::size_t> bytes_sent = 0;

  std::mutex mutex;
  Hook before;
  std::map<std::string, std::string> objects;
  std::map<std::string, std::map<std::size_t, std::string>> uploads;

  Environment environment();

  /// The folders that have any object, or only those that are committed.
  std::vector<std::string> folders(std::string_view with = "") {
    const std::scoped_lock guard(mutex);
    std::set<std::string> found;
    for (const auto& [key, value] : objects) {
      const auto slash = key.find('/');
      if (slash != std::string::npos && key.ends_with(with)) found.insert(key.substr(0, slash));
    }
    return {found.begin(), found.end()};
  }
  std::vector<std::string> committed() { return folders("/XXH128SUMS"); }
};

class MemoryBucket final : public Bucket {
 public:
  /// The cloud holds the objects of one prefix, which a client of the whole bucket puts before
  /// keys.
  explicit MemoryBucket(Cloud& cloud, std::string prefix = "")
      : cloud_(cloud), prefix_(std::move(prefix)) {}

  Page list_page(const std::string& wanted, const std::string& token) override {
    const auto prefix = inner(wanted);
    const auto guard = request("list", prefix);
    std::vector<Object> listed;
    listed.reserve(cloud_.objects.size());
    for (const auto& [key, value] : cloud_.objects) {
      if (!key.starts_with(prefix) || key < token) continue;
      if (listed.size() == cloud_.page_size) return {listed, key};
      listed.push_back(
          {prefix_ + key, value.size(), std::to_string(std::hash<std::string>()(value))});
    }
    return {listed, ""};
  }
  void read(const std::string& whole, std::uint64_t offset, std::span<std::byte> out) override {
    const auto key = inner(whole);
    const auto guard = request("read", key);
    const auto found = cloud_.objects.find(key);
    if (found == cloud_.objects.end()) {
      throw Error(ErrorCode::io, key, std::make_error_code(std::errc::no_such_file_or_directory));
    }
    if (found->second.size() < offset + out.size()) throw Error(ErrorCode::malformed, key);
    cloud_.bytes_read += out.size();
    found->second.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
  }
  void write(const std::string& key, std::span<const std::byte> bytes, IfTaken if_taken) override {
    const auto guard = request("write", inner(key));
    cloud_.bytes_sent += bytes.size();
    put(inner(key), text_of(bytes),
        cloud_.ignores_condition_of_writes ? IfTaken::overwrite : if_taken);
  }
  void remove(std::span<const std::string> keys) override {
    for (const auto& key : keys) {
      const auto guard = request("remove", inner(key));
      cloud_.objects.erase(inner(key));
    }
  }

  Upload begin_upload(const std::string& whole) override {
    const auto key = inner(whole);
    const auto guard = request("begin_upload", key);
    cloud_.uploads[key] = {};
    return {key, key};
  }
  std::string write_part(const Upload& upload, std::size_t index,
                         std::span<const std::byte> bytes) override {
    const auto guard = request("write_part", upload.key);
    cloud_.bytes_sent += bytes.size();
    cloud_.uploads.at(upload.id)[index] = text_of(bytes);
    return std::to_string(index);
  }
  std::string copy_part(const Upload& upload, std::size_t index, const Range& from,
                        std::span<const std::byte> expected) override {
    const auto guard = request("copy_part", upload.key);
    const auto found = cloud_.objects.find(inner(from.key));
    if (found == cloud_.objects.end()) throw Error(ErrorCode::io, from.key);
    auto& part = cloud_.uploads.at(upload.id)[index];
    part = found->second.substr(from.offset, from.bytes);
    return expected.empty() || part == text_of(expected) ? std::to_string(index) : "";
  }
  void finish_upload(const Upload& upload, std::span<const std::string> receipts) override {
    const auto guard = request("finish_upload", upload.key);
    std::string whole;
    for (const auto& receipt : receipts)
      whole += cloud_.uploads.at(upload.id).at(std::stoul(receipt));
    put(upload.key, std::move(whole),
        cloud_.ignores_condition_of_uploads ? IfTaken::overwrite : IfTaken::fail);
    cloud_.uploads.erase(upload.id);
  }
  void abort_upload(const Upload& upload) override {
    const auto guard = request("abort_upload", upload.key);
    cloud_.uploads.erase(upload.id);
  }
  std::vector<Upload> list_uploads() override {
    const auto guard = request("list_uploads", "");
    std::vector<Upload> listed;
    listed.reserve(cloud_.uploads.size());
    for (const auto& [key, parts] : cloud_.uploads) listed.push_back({key, key});
    return listed;
  }

  void set_cancelled(bool on) noexcept override { is_cancelled_ = on; }
  Reuse reuse() override { return cloud_.reuse; }

 private:
  [[nodiscard]] std::string inner(const std::string& key) const {
    return key.starts_with(prefix_) ? key.substr(prefix_.size()) : "elsewhere/" + key;
  }

  static std::string text_of(std::span<const std::byte> bytes) {
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  std::unique_lock<std::mutex> request(std::string_view call, const std::string& key) {
    if (call.starts_with("write") && key.ends_with(".safetensors") && cloud_.is_slow) {
      ++cloud_.waiting;
      while (cloud_.is_slow && !is_cancelled_)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    std::unique_lock lock(cloud_.mutex);
    if (cloud_.before) cloud_.before(call, key);
    if (cloud_.is_down || is_cancelled_) throw Error(ErrorCode::io, "the bucket does not answer");
    return lock;
  }

  void put(const std::string& key, std::string value, IfTaken if_taken) {
    if (if_taken == IfTaken::fail && cloud_.objects.contains(key))
      throw Error(ErrorCode::already_exists, key);
    cloud_.objects[key] = std::move(value);
  }

  Cloud& cloud_;
  std::string prefix_;
  std::atomic<bool> is_cancelled_ = false;
};

inline Environment Cloud::environment() {
  return {.open_bucket =
              [this](const std::string& address) {
                return std::make_unique<MemoryBucket>(*this,
                                                      address == "s3://bucket" ? "run/" : "");
              },
          .owner_poll_seconds = owner_poll_seconds};
}

}  // namespace stepkeep::test
