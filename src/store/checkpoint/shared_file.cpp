#include "store/checkpoint/shared_file.hpp"

#include <algorithm>
#include <cstring>

#include "tensor/staging_buffer.hpp"

namespace stepkeep {
namespace {

class LinkedFile final : public File {
 public:
  LinkedFile(Disk disk, InputFile original, Path link, std::function<void()> on_difference)
      : disk_(disk),
        original_(std::move(original)),
        path_(std::move(link)),
        on_difference_(std::move(on_difference)) {}

  std::size_t write(std::span<const std::byte> in) override {
    in = own_ ? in : in.first(std::min(in.size(), block_bytes));
    if (!own_ && !is_stored_next(in)) replace_link();
    if (own_) own_->write(in);
    written_ += in.size();
    return in.size();
  }
  void sync() override { own_ ? own_->sync() : original_.sync(); }
  void close() override {
    if (own_) own_->close();
  }
  std::uint64_t size() override { return written_; }
  std::size_t read(std::uint64_t /*offset*/, std::span<std::byte> /*out*/) override {
    throw std::system_error(std::make_error_code(std::errc::bad_file_descriptor));
  }

 private:
  static constexpr std::size_t block_bytes = std::size_t{4} << 20U;

  std::span<const std::byte> read_original(std::uint64_t offset, std::size_t bytes) {
    const auto block = memory_.reserve(bytes);
    original_.read(offset, block);
    return block;
  }

  bool is_stored_next(std::span<const std::byte> bytes) try {
    return std::memcmp(read_original(written_, bytes.size()).data(), bytes.data(), bytes.size()) ==
           0;
  } catch (const Error&) {
    return false;  // What cannot be read is not shared.
  }

  void replace_link() {
    on_difference_();
    disk_.remove(path_);
    auto& file = own_.emplace(disk_.create(path_, original_.size()));
    for (std::uint64_t done = 0; done < written_; done += block_bytes)
      file.write(read_original(done, std::min<std::uint64_t>(block_bytes, written_ - done)));
  }

  Disk disk_;
  InputFile original_;
  Path path_;
  std::function<void()> on_difference_;
  StagingBuffer memory_;
  std::uint64_t written_ = 0;
  std::optional<OutputFile> own_;
};

}  // namespace

Path find_original(Disk disk, const Path& dir, const Originals& originals, const std::string& name,
                   std::uint64_t bytes) {
  for (const auto& folder : originals.folders) {
    auto file = dir / folder / name;
    try {
      const auto& apart = originals.kept_apart;
      if (disk.kind(file) == FileKind::file && disk.open(file).size() == bytes &&
          (apart.empty() || !disk.is_same_file(file, dir / apart / name)))
        return file;
    } catch (const Error&) {
      continue;
    }
  }
  return {};
}

OutputFile create_like(Disk disk, const Path& original, const Path& path, std::uint64_t bytes,
                       std::function<void()> on_difference) {
  std::optional<InputFile> stored;
  best_effort([&] { stored = disk.open_past_cache(original); });
  if (!stored || stored->size() != bytes || !disk.try_link(original, path))
    return disk.create(path, bytes);
  return {path,
          std::make_unique<LinkedFile>(disk, std::move(*stored), path, std::move(on_difference))};
}

}  // namespace stepkeep
