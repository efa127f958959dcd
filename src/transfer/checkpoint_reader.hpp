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
/// what `item` reads, even if a live writer prunes or replaces the folder in between. Only
/// past 256 files, which takes very many ranks, is each opened anew when it is read.
class CheckpointReader {
 public:
  /// Throws the entry's `problem`.
  CheckpointReader(Disk disk, Entry entry);

  [[nodiscard]] const Entry& entry() const { return entry_; }

  /// Checks the size and digest of every file, several at a time. Throws damage, naming the file.
  /// With a `seat`, it checks only that rank's share of them.
  void verify(std::size_t threads, const Progress& progress = {}, const Seat& seat = {});

  /// The saved state of an item of the manifest, with slices joined. Its tensors read from the
  /// files.
  State item(const std::string& name, std::int64_t owner = 0);
  /// Verifies the files that `item` has used.
  void verify_used(std::size_t threads);
  /// Both of those.
  State verified_item(const std::string& name, std::size_t threads, std::int64_t owner = 0);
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
  std::map<std::string, SharedFile> held_;
  std::set<std::string> used_;
};

}  // namespace stepkeep
