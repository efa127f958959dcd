#pragma once

#include <map>
#include <set>
#include <string>

#include "policy/division.hpp"
#include "policy/history.hpp"
#include "stepkeep/stateful.hpp"
#include "transfer/hash_file.hpp"
#include "transfer/tensor_files.hpp"

namespace stepkeep {

/// Reads one checkpoint. The items' files stay open from first use, so what `verify` has checked is
/// what `item` reads, even if a live writer prunes or replaces the folder in between. It keeps
/// no more than 256 files open, and opens the others for each read.
class CheckpointReader {
 public:
  /// Throws the entry's `problem`.
  CheckpointReader(Disk disk, Entry entry);

  [[nodiscard]] const Entry& entry() const { return entry_; }

  /// Checks the size and digest of every file, several at a time. Throws damage, naming the file.
  /// With a `rank_info`, it checks only that rank's share of them.
  void verify(std::size_t threads, const Progress& progress = {}, const RankInfo& rank_info = {});

  /// The saved state of an item of the manifest, with slices joined. Its tensors read from the
  /// files.
  State item(const std::string& name, std::int64_t owner = 0);
  /// Opens the items' files now, so that they stay readable if the checkpoint is pruned. For that
  /// it may take a quarter of the descriptors that the process may have.
  void open_files();
  /// Verifies the files that `item` has used since the last call, unless that has been done.
  void verify_used(std::size_t threads);
  /// `item`, and then `verify_used`.
  State verified_item(const std::string& name, std::size_t threads, std::int64_t owner = 0);
  /// Throws damage unless this one file has its size and digest.
  void verify_file(const std::string& file) { verify_files({file}, 1, {}); }
  /// The tensors of one safetensors file, such as a single shard.
  std::vector<Tensor> verified_tensors(const std::string& file, std::size_t threads);

 private:
  /// Throws Error{not_found} if `error` only shows that a live writer has taken the folder away.
  void rule_out_a_race(const Error& error) const;
  [[nodiscard]] SharedFile open(const std::string& name) const;
  State read_parts(const ItemRecord& record, std::int64_t owner);
  SharedFile use(const std::string& name);
  [[nodiscard]] std::vector<std::string> largest_first(std::vector<std::string> files) const;
  void verify_files(const std::vector<std::string>& files, std::size_t threads,
                    const Progress& progress);

  Disk disk_;
  Entry entry_;
  std::size_t most_open_ = 256;
  std::map<std::string, SharedFile> held_;
  std::set<std::string> used_;
  std::set<std::string> verified_;
};

}  // namespace stepkeep
