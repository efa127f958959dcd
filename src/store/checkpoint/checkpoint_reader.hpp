#pragma once

#include <memory>
#include <string>

#include "policy/division.hpp"
#include "stepkeep/stateful.hpp"
#include "store/checkpoint/checkpoint_files.hpp"
#include "tensor/slice_index.hpp"

namespace stepkeep {

/// Reads one checkpoint's items. Their tensors read from the files, and may outlive the reader.
class CheckpointReader {
 public:
  /// Throws the entry's `problem`.
  CheckpointReader(Disk disk, Entry entry, Verify method = Verify::fast)
      : files_(std::make_shared<CheckpointFiles>(disk, std::move(entry), method)) {}

  [[nodiscard]] const Entry& entry() const { return files_->entry(); }
  [[nodiscard]] CheckpointFiles& files() const { return *files_; }

  /// Verifies every file that a restore relies on. Throws damage, naming the file.
  void verify(std::size_t threads, const Progress& progress = {});

  /// The saved state of an item of the manifest, with slices joined. If `wanted` has names, tensors
  /// that are in other files than those may be left out.
  State item(const std::string& name, std::int64_t owner = 0,
             std::span<const std::string> wanted = {});
  /// As `item`, but where the item has an index of slices, a part is opened only when it is needed.
  State item_on_demand(const std::string& name, std::int64_t owner);
  /// As `item_on_demand`, where the entry lists only some of the item's `parts`. Empty unless an
  /// index of slices covers the owner.
  std::optional<State> indexed_item(const std::string& name, std::int64_t owner, std::size_t parts,
                                    ReadPart read_part);
  /// The tensors of a part's file or index.
  std::vector<Tensor> tensors_in(const std::string& file);
  /// Turns the `state` of the item's `owner` into what `rank` had, if that has saved a variant.
  void apply_variant(State& state, const std::string& name, std::int64_t owner, std::int64_t rank);
  /// `item`, with its files verified.
  State verified_item(const std::string& name, std::size_t threads, std::int64_t owner = 0);
  /// The tensors of one safetensors file, such as a single shard.
  std::vector<Tensor> verified_tensors(const std::string& file, std::size_t threads);

 private:
  Json read_value(const std::string& file);
  State read_parts(const ItemRecord& record, std::int64_t owner,
                   std::span<const std::string> wanted);

  std::shared_ptr<CheckpointFiles> files_;
};

/// Checks the size and each recorded digest of every file. Throws damage, naming the file.
void verify_checkpoint(Disk disk, const Entry& entry, std::size_t threads,
                       const Progress& progress = {});

}  // namespace stepkeep
