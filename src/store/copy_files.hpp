#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/interrupt.hpp"
#include "io/disk.hpp"
#include "policy/history.hpp"

namespace stepkeep {

/// How to copy one file, between any two kinds of storage. An empty file has one empty part.
struct Copy {
  std::uint64_t bytes = 0;
  /// Fills a part. Several may be read at once.
  std::function<void(std::uint64_t offset, std::span<std::byte> part)> read;
  /// Gets the parts one at a time, in order. It may return work that is still to be done with the
  /// part, which then runs beside that of the next ones.
  std::function<std::function<void()>(std::uint64_t offset, std::span<const std::byte> part)> write;
  /// If given, it runs once every part is written.
  std::function<void()> finish{};
};

/// The loop behind all copying. Each worker has memory for one part, and a single worker goes
/// through the files in order. After a failure, no further part is begun.
void run_copies(const std::vector<Copy>& copies, std::size_t workers, std::uint64_t part_bytes);

/// Copies a file on the caller's thread, unverified. Returns the copy, still open.
[[nodiscard]] OutputFile copy_file(Disk disk, const Path& from, const Path& to);

struct FileToCopy {
  std::string name;
  std::uint64_t bytes = 0;
  std::string digest;
  /// A folder beside the copy's own, whose file of that name it may share. May be empty.
  std::string original{};
};

/// All but the commit file, which publishing writes. The largest comes first.
std::vector<FileToCopy> files_to_copy(const Entry& entry);
/// With their originals in the `history` of the run `dir`, which the copy is going to join.
std::vector<FileToCopy> files_to_copy(const Entry& entry, Disk target, const Path& dir,
                                      const History& history);

/// Copies files from the folder `from` into the staged folder `to`, durably, in parts side by side,
/// through 128 MiB of memory. A file that lacks its digest is never completed, and its damage is
/// thrown.
void copy_files(const std::vector<FileToCopy>& files, Disk source, const Path& from, Disk target,
                const Path& to, const Progress& progress = {});

/// Runs `copy`, and again if it meets a wrong checksum: a bit that flips on the way must not cost a
/// good checkpoint.
template <class Work>
auto once_more_if_garbled(const Work& copy) try {
  return copy();
} catch (const Error& error) {
  if (error.code() != ErrorCode::checksum_mismatch) throw;
  return copy();
}

}  // namespace stepkeep
