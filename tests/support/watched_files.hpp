#pragma once

#include <cerrno>
#include <cmath>
#include <functional>
#include <memory>
#include <string_view>
#include <system_error>

#include "io/environment.hpp"

namespace stepkeep::test {

[[noreturn]] inline void throw_errno(int number) {
  throw std::system_error(number, std::generic_category());
}

/// Another file system, with a hook before each call that may throw, block or count.
class WatchedFiles : public FileSystem {
 public:
  /// Gets the call's name, such as "write", and its path. It runs on any thread.
  std::function<void(std::string_view call, const Path& path)> before = [](auto, const auto&) {};

  explicit WatchedFiles(FileSystem& inner = system_files()) : inner_(&inner) {}

  Environment environment() { return {.disk = Disk(*this), .owner_poll_seconds = INFINITY}; }

  std::unique_ptr<File> open(const Path& path) override {
    before("open", path);
    return watch(inner_->open(path), path);
  }
  std::unique_ptr<File> create(const Path& path, IfTaken if_taken, std::uint64_t bytes) override {
    before("create", path);
    return watch(inner_->create(path, if_taken, bytes), path);
  }
  std::unique_ptr<File> lock(const Path& path) override {
    before("lock", path);
    return inner_->lock(path);
  }
  FileKind kind(const Path& path, Links links) override {
    before("kind", path);
    return inner_->kind(path, links);
  }
  std::vector<std::string> list(const Path& folder) override {
    before("list", folder);
    return inner_->list(folder);
  }
  void make_folder(const Path& folder) override {
    before("make_folder", folder);
    inner_->make_folder(folder);
  }
  void sync_folder(const Path& folder) override {
    before("sync_folder", folder);
    inner_->sync_folder(folder);
  }
  void rename(const Path& from, const Path& to, IfTaken if_taken) override {
    before("rename", to);
    inner_->rename(from, to, if_taken);
  }
  void link(const Path& from, const Path& to) override {
    before("link", to);
    inner_->link(from, to);
  }
  bool is_same_file(const Path& left, const Path& right) override {
    return inner_->is_same_file(left, right);
  }
  void remove(const Path& path) override {
    before("remove", path);
    inner_->remove(path);
  }

 private:
  struct WatchedFile : File {
    WatchedFiles* files = nullptr;
    std::unique_ptr<File> inner;
    Path path;

    File& after_hook(std::string_view call) const {
      files->before(call, path);
      return *inner;
    }
    std::size_t read(std::uint64_t offset, std::span<std::byte> out) override {
      return after_hook("read").read(offset, out);
    }
    std::size_t write(std::span<const std::byte> in) override {
      return after_hook("write").write(in);
    }
    std::uint64_t size() override { return after_hook("size").size(); }
    void sync() override { after_hook("sync").sync(); }
    void close() override { after_hook("close").close(); }
  };

  std::unique_ptr<File> watch(std::unique_ptr<File> inner, const Path& path) {
    if (!inner) return nullptr;
    auto file = std::make_unique<WatchedFile>();
    file->files = this;
    file->inner = std::move(inner);
    file->path = path;
    return file;
  }

  FileSystem* inner_;
};

}  // namespace stepkeep::test
