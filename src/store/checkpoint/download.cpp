#include "store/checkpoint/download.hpp"

#include <algorithm>

#include "base/parallel.hpp"
#include "tensor/staging_buffer.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t requests_at_once = 16;
constexpr std::size_t request_bytes = 8 << 20;

class FileInMemory final : public File {
 public:
  explicit FileInMemory(std::size_t size) {
    if (size < request_bytes) small_.resize(size);
    bytes = size < request_bytes ? std::span(small_) : large_.reserve(size);
  }

  std::size_t read(std::uint64_t offset, std::span<std::byte> out) override {
    const auto rest = bytes.subspan(std::min(offset, bytes.size()));
    const auto count = std::min(rest.size(), out.size());
    std::ranges::copy(rest.first(count), out.begin());
    return count;
  }
  std::size_t write(std::span<const std::byte>) override {
    throw std::system_error(std::make_error_code(std::errc::bad_file_descriptor));
  }
  std::uint64_t size() override { return bytes.size(); }
  void sync() override {}
  void close() override {}

  std::span<std::byte> bytes;

 private:
  std::vector<std::byte> small_;
  StagingBuffer large_;
};

}  // namespace

std::vector<SharedFile> download(const std::vector<SharedFile>& files, const Progress& progress) {
  struct Range {
    const InputFile* from;
    std::uint64_t offset;
    std::span<std::byte> to;
  };
  std::vector<SharedFile> copies;
  std::vector<Range> ranges;
  for (const auto& file : files) {
    auto copy = std::make_unique<FileInMemory>(file->size());
    for (std::size_t offset = 0; offset < file->size(); offset += request_bytes) {
      const auto bytes = std::min(request_bytes, file->size() - offset);
      ranges.push_back({file.get(), offset, copy->bytes.subspan(offset, bytes)});
    }
    copies.push_back(std::make_shared<const InputFile>(file->path(), std::move(copy)));
  }
  parallel_for(ranges.size(), requests_at_once, [&](std::size_t index) {
    ranges[index].from->read(ranges[index].offset, ranges[index].to);
    if (progress) progress(0);
  });
  return copies;
}

}  // namespace stepkeep
