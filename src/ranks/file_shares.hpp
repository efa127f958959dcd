#pragma once

#include "ranks/coordinator.hpp"
#include "store/copy_files.hpp"

namespace stepkeep {

/// One rank's part of a checkpoint's copying. The folders' names are in their tiers.
struct Share {
  std::string from{};
  std::string to{};
  std::vector<FileToCopy> files{};
};

BOOST_DESCRIBE_STRUCT(FileToCopy, (), (name, bytes, digest, original))
BOOST_DESCRIBE_STRUCT(Share, (), (from, to, files))

/// `history` is that of the run in which `staged` lies.
inline std::vector<Share> share_out(const Entry& entry, Disk target, const Path& staged,
                                    const History& history, std::size_t ranks) {
  std::vector<Share> shares(ranks, {entry.path.filename(), staged.filename()});
  std::size_t next = 0;
  for (auto& file : files_to_copy(entry, target, staged.parent_path(), history))
    shares[next++ % ranks].files.push_back(std::move(file));
  return shares;
}

}  // namespace stepkeep
