#include "io/lazy_file.hpp"

#include <system_error>

namespace stepkeep {
namespace {

class LazyFile final : public File {
 public:
  LazyFile(FileSystem& files, Path path) : files_(files), path_(std::move(path)) {}

  std::size_t read(std::uint64_t offset, std::span<std::byte> out) override {
    return open()->read(offset, out);
  }
  std::size_t write(std::span<const std::byte> in) override { return open()->write(in); }
  std::uint64_t size() override { return open()->size(); }
  void sync() override { open()->sync(); }
  void close() override {}

 private:
  [[nodiscard]] std::unique_ptr<File> open() const {
    auto file = files_.open(path_);
    if (!file) throw std::system_error(std::make_error_code(std::errc::invalid_argument));
    return file;
  }

  FileSystem& files_;
  Path path_;
};

}  // namespace

std::unique_ptr<File> open_for_each_call(FileSystem& files, Path path) {
  return std::make_unique<LazyFile>(files, std::move(path));
}

}  // namespace stepkeep
