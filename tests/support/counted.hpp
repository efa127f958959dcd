#pragma once

// Counts of the bytes that a rank reads from files, and sends through the store.

#include <atomic>

#include "stepkeep/world.hpp"
#include "watched_files.hpp"

namespace stepkeep::test {

class CountedFiles final : public WatchedFiles {
 public:
  explicit CountedFiles(std::atomic<long>& bytes_read) : bytes_read_(bytes_read) {}

  std::unique_ptr<File> open(const Path& path) override {
    return std::make_unique<CountedFile>(WatchedFiles::open(path), bytes_read_);
  }

 private:
  struct CountedFile final : File {
    CountedFile(std::unique_ptr<File> file, std::atomic<long>& count)
        : inner(std::move(file)), bytes_read(count) {}

    std::size_t read(std::uint64_t offset, std::span<std::byte> out) override {
      const auto count = inner->read(offset, out);
      bytes_read += static_cast<long>(count);
      return count;
    }
    std::size_t write(std::span<const std::byte> in) override { return inner->write(in); }
    std::uint64_t size() override { return inner->size(); }
    void sync() override { inner->sync(); }
    void close() override { inner->close(); }

    std::unique_ptr<File> inner;
    std::atomic<long>& bytes_read;
  };

  std::atomic<long>& bytes_read_;
};

/// Each message is fetched once, so the bytes that are set are also those that the ranks receive.
class CountedStore final : public KeyValueStore {
 public:
  CountedStore(std::shared_ptr<KeyValueStore> store, std::atomic<long>& calls,
               std::atomic<long>& bytes_set)
      : store_(std::move(store)), calls_(calls), bytes_set_(bytes_set) {}

  void set(const std::string& key, const std::string& value) override {
    bytes_set_ += std::ssize(value);
    use().set(key, value);
  }
  std::optional<std::string> get(const std::string& key) override { return use().get(key); }
  void remove(const std::string& key) override { use().remove(key); }

 private:
  KeyValueStore& use() {
    ++calls_;
    return *store_;
  }

  std::shared_ptr<KeyValueStore> store_;
  std::atomic<long>& calls_;
  std::atomic<long>& bytes_set_;
};

}  // namespace stepkeep::test
