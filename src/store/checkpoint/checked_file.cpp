#include "store/checkpoint/checked_file.hpp"

#include <algorithm>

#include "format/checksums.hpp"

namespace stepkeep {
namespace {

constexpr auto chunk_bytes = ChunkDigests::chunk_bytes;

}  // namespace

CheckedFile::CheckedFile(SharedFile file, std::optional<ChunkDigests> digests,
                         std::vector<std::string> recorded, bool is_steady)
    : file_(std::move(file)),
      recorded_(std::move(recorded)),
      is_steady_(is_steady),
      is_verified_(ChunkDigests::count_for(file_->size())),
      digests_(digests ? std::make_shared<ChunkDigests>(std::move(*digests)) : nullptr) {}

std::shared_ptr<const ChunkDigests> CheckedFile::digests() {
  const std::scoped_lock guard(mutex_);
  return digests_;
}

void CheckedFile::verify(std::uint64_t begin, std::uint64_t end, const Progress& progress) {
  if (!has_digests()) {
    verify_whole(progress);
    return;
  }
  // One chunk stays in the core's cache. What has to be fetched is worth a larger request.
  const std::uint64_t block_bytes = is_steady_ ? chunk_bytes : 32 * chunk_bytes;
  std::vector<std::byte> block;
  for (auto offset = begin; offset < end; offset += block_bytes) {
    block.resize(std::min(block_bytes, end - offset));
    if (!is_verified_[offset / chunk_bytes]) read_chunks(offset, block, progress);
    if (progress) progress(block.size());
  }
}

std::size_t CheckedFile::read(std::uint64_t offset, std::span<std::byte> out) {
  if (offset >= size()) return 0;
  const auto first = offset / chunk_bytes;
  const auto wanted_end = std::min(offset + out.size(), size());
  // As far as the chunks are all verified, or all not. The caller comes again for the rest.
  const bool is_verified = is_verified_[first];
  auto end = (first + 1) * chunk_bytes;
  while (end < wanted_end && is_verified_[end / chunk_bytes] == is_verified) end += chunk_bytes;
  end = std::min(end, wanted_end);
  if (is_verified) {
    file_->read(offset, out.first(end - offset));
    return end - offset;
  }
  const auto begin = first * chunk_bytes;
  const auto end_of_whole = end == size() ? end : end / chunk_bytes * chunk_bytes;
  if (offset == begin && end_of_whole > begin) {
    read_chunks(begin, out.first(end_of_whole - begin), {});
    return end_of_whole - begin;
  }
  std::vector<std::byte> chunk(std::min<std::uint64_t>(chunk_bytes, size() - begin));
  read_chunks(begin, chunk, {});
  const auto count = std::min(end, begin + chunk.size()) - offset;
  std::ranges::copy(std::span(chunk).subspan(offset - begin, count), out.begin());
  return count;
}

std::size_t CheckedFile::write(std::span<const std::byte> /*in*/) {
  throw std::system_error(std::make_error_code(std::errc::bad_file_descriptor));
}

void CheckedFile::read_chunks(std::uint64_t offset, std::span<std::byte> out,
                              const Progress& progress) {
  const auto read_matching = [&](const std::shared_ptr<const ChunkDigests>& expected) {
    if (!expected) return false;
    file_->read(offset, out);
    for (std::size_t place = 0; place < out.size(); place += chunk_bytes) {
      const auto index = (offset + place) / chunk_bytes;
      if (!expected->matches(index, out.subspan(place, std::min(chunk_bytes, out.size() - place))))
        return false;
      if (is_steady_) is_verified_[index] = true;
    }
    return true;
  };
  if (read_matching(digests()) || read_matching(verify_whole(progress))) return;
  fail(ErrorCode::checksum_mismatch, file_->path(), " has changed since it was verified");
}

std::shared_ptr<const ChunkDigests> CheckedFile::verify_whole(const Progress& progress) {
  const std::scoped_lock guard(mutex_);
  if (mismatch_) throw Error(*mismatch_);
  if (is_whole_verified_) return digests_;
  ChunkHasher chunks;
  try {
    require_digests(*file_, recorded_, progress, &chunks);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::checksum_mismatch) mismatch_ = error;
    throw;
  }
  if (auto made = ChunkDigests::parse(chunks.finish(""), size(), ""))
    digests_ = std::make_shared<ChunkDigests>(std::move(*made));
  is_whole_verified_ = true;
  return digests_;
}

}  // namespace stepkeep
