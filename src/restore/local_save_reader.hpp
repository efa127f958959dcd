#pragma once

#include "base/interrupt.hpp"
#include "ranks/local_tier.hpp"
#include "restore/rank_reader.hpp"

namespace stepkeep {

/// A save in `local_dir`, open for a restore. No node need hold all its files, so they are fetched
/// from the others. Every rank makes the same calls, which throw damage for a node's failing disk
/// too.
class LocalSaveReader {
 public:
  /// Verifies what each node has, and brings it the files that its ranks are sure to read. Throws
  /// damage unless the nodes have all files between them.
  LocalSaveReader(const LocalTier& tier, const std::string& name, Disk disk, Coordinator& ranks,
                  const Interrupt& interrupt);

  /// Except on the main rank, it has only a path, a name and a tier.
  [[nodiscard]] const Entry& entry() const { return entry_; }

  /// As `Coordinator::on_all`. When `work` needs a file of `reader` that this node lacks, it is
  /// fetched then, because only the items' checks show which of the other ranks' parts a rank
  /// needs.
  void on_all(const Round& round, RankReader& reader, const std::function<void()>& work);

 private:
  void fetch_manifest();
  void verify_held_files();
  /// Opens just the files that the main rank has `listed` for this one.
  [[nodiscard]] CheckpointFiles open(const ListedFiles& listed) const;
  /// If any rank has `wanted` files, fetches them all, and returns true.
  bool fetch_wanted(const FileNames& wanted);
  void fetch(const FileNames& wanted);

  const LocalTier& tier_;
  Disk disk_;
  Coordinator& ranks_;
  const Interrupt& interrupt_;
  Entry entry_;
  FileNames held_;  ///< The files that this rank answers for.
};

}  // namespace stepkeep
