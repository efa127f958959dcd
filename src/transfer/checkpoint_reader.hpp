#pragma once

#include <map>
#include <string>

#include "policy/history.hpp"
#include "stepkeep/stateful.hpp"
#include "transfer/hash_file.hpp"
#include "transfer/tensor_files.hpp"

namespace stepkeep {

/// Reads one checkpoint. The items' files stay open from first use, so what `verify` has checked is
/// what `item` reads, even if a live writer prunes or replaces the folder in between.
class CheckpointReader {
 public:
  /// Throws the entry's `problem`.
  CheckpointReader(Disk disk, Entry entry);

  [[nodiscard]] const Entry& entry() const { return entry_; }

  /// Checks the size and digest of every file, several at a time. Throws damage, naming the file.
  void verify(std::size_t threads, const Progress& progress = {});

  /// The saved state of an item of the manifest. Its tensors read from the files.
  State item(const std::string& name);
  /// As `item`, and verifies the files that it has used.
  State verified_item(const std::string& name, std::size_t threads);
  /// The tensors of one safetensors file, such as a single shard.
  std::vector<Tensor> verified_tensors(const std::string& file, std::size_t threads);

 private:
  /// Throws Error{not_found} if `error` only shows that a live writer has taken the folder away.
  void rule_out_a_race(const Error& error) const;
  [[nodiscard]] SharedFile open(const std::string& name) const;
  SharedFile held(const std::string& name);
  void verify_files(std::vector<std::string> files, std::size_t threads, const Progress& progress);

  Disk disk_;
  Entry entry_;
  std::map<std::string, SharedFile> held_;
};

}  // namespace stepkeep
