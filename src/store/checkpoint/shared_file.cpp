#include "store/checkpoint/shared_file.hpp"

#include <algorithm>
#include <cstring>

#include "io/bucket.hpp"
#include "tensor/staging_buffer.hpp"

namespace stepkeep {
namespace {

/// Empty unless it can be read, and has so many `bytes`.
std::optional<InputFile> open_stored(Disk disk, const Path& path, std::uint64_t bytes) try {
  auto file = disk.open_past_cache(path);
  return file.size() == bytes ? std::optional(std::move(file)) : std::nullopt;
} catch (const Error& error) {
  // A server that has been outwaited in vain is not waited for again by an upload.
  if (is_transient(error) && disk.traits(path).reads_by_request) throw;
  return std::nullopt;
}

/// Empty, with nothing at `path`, unless the server makes a copy of the right size.
std::optional<InputFile> make_copy(Disk disk, const Path& original, const Path& path,
                                   std::uint64_t bytes) {
  if (!disk.try_copy(original, path, bytes)) return std::nullopt;
  // Plain reads have no patience, so a copy that the server cannot read soon gives way.
  if (open_stored(disk, path, bytes)) return disk.open(path, bytes);
  disk.remove(path);
  return std::nullopt;
}

/// A link to `original`, or a server's `copy` of it, that is compared with what is written. A copy
/// is read itself, since servers have garbled what they copied.
class ComparedFile final : public File {
 public:
  ComparedFile(Disk disk, InputFile original, std::optional<InputFile> copy, Path path,
               std::function<void()> on_difference)
      : disk_(disk),
        original_(std::move(original)),
        copy_(std::move(copy)),
        path_(std::move(path)),
        on_difference_(std::move(on_difference)) {}

  std::size_t write(std::span<const std::byte> in) override {
    in = own_ ? in : in.first(std::min(in.size(), block_bytes));
    if (!own_ && !has_next(copy_ ? *copy_ : original_, in)) {
      disk_.remove(path_);
      if (!copy_ || !has_next(original_, in)) on_difference_();
      begin_own_file();
    }
    if (own_) {
      own_->write(in);
    } else {
      compared_.update(in);
    }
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

  std::span<const std::byte> read_block(const InputFile& file, std::uint64_t offset,
                                        std::size_t bytes) {
    const auto block = memory_.reserve(bytes);
    file.read(offset, block);
    return block;
  }

  bool has_next(const InputFile& file, std::span<const std::byte> bytes) try {
    const auto stored = read_block(file, written_, bytes.size());
    return std::memcmp(stored.data(), bytes.data(), bytes.size()) == 0;
  } catch (const Error&) {
    return false;  // What cannot be read is not shared.
  }

  /// What has compared equal is no longer in memory, so it comes from the original.
  void begin_own_file() {
    auto& file = own_.emplace(disk_.create(path_, original_.size()));
    Hasher again(Hash::xxh128);
    for (std::uint64_t done = 0; done < written_; done += block_bytes) {
      const auto block =
          read_block(original_, done, std::min<std::uint64_t>(block_bytes, written_ - done));
      again.update(block);
      file.write(block);
    }
    if (again.finish() != compared_.finish())
      fail(ErrorCode::io, original_.path(), " gives other bytes than those that were compared");
  }

  Disk disk_;
  InputFile original_;
  std::optional<InputFile> copy_;
  Hasher compared_{Hash::xxh128};
  Path path_;
  std::function<void()> on_difference_;
  StagingBuffer memory_;
  std::uint64_t written_ = 0;
  std::optional<OutputFile> own_;
};

}  // namespace

Path find_original(Disk disk, const Path& dir, const Originals& originals, const std::string& name,
                   std::uint64_t bytes) {
  if (disk.reuse(dir, bytes) == Reuse::none) return {};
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
  const auto reuse = disk.reuse(path, bytes);
  if (reuse == Reuse::checked_parts) return disk.create_from(original, path, bytes);
  auto stored = reuse == Reuse::none ? std::nullopt : open_stored(disk, original, bytes);
  if (!stored) return disk.create(path, bytes);
  auto copy = reuse == Reuse::copy ? make_copy(disk, original, path, bytes) : std::nullopt;
  if (reuse == Reuse::copy ? !copy : !disk.try_link(original, path))
    return disk.create(path, bytes);
  return {path, std::make_unique<ComparedFile>(disk, std::move(*stored), std::move(copy), path,
                                               std::move(on_difference))};
}

}  // namespace stepkeep
