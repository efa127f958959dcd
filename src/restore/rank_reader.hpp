#pragma once

#include "ranks/coordinator.hpp"
#include "restore/excerpt.hpp"
#include "store/checkpoint/checkpoint_reader.hpp"

namespace stepkeep {

/// What one rank reads of a checkpoint for a restore. The main rank has the whole manifest. Each
/// other rank has excerpts, and reads the whole only when it needs a part that they lack.
class RankReader : public std::enable_shared_from_this<RankReader> {
 public:
  using Fetch = std::function<void(const std::string& name)>;

  /// Collective. The main rank's `entry` is whole. Of another's, only path, name and tier count.
  /// `download_budget` is for `CheckpointFiles::keep_downloads`.
  RankReader(Disk disk, const Entry& entry, Verify method, std::uint64_t download_budget,
             Coordinator& ranks);

  /// As `CheckpointFiles::fetch_absent_with`. `fetch` is also called before the manifest is read.
  void fetch_absent_with(const Fetch& fetch);

  /// Verifies this rank's share of the files. Throws damage, naming the file. It comes before all
  /// the calls below.
  void verify(std::size_t threads, const Progress& progress);
  /// Except on the main rank, it lacks most of the other ranks' parts, variants and fingerprints.
  [[nodiscard]] const Entry& entry() const { return own_->entry(); }
  /// As `CheckpointReader::item_on_demand`. Its tensors keep this object.
  State item(const std::string& name, std::int64_t owner);
  void apply_variant(State& state, const std::string& name, std::int64_t owner, std::int64_t rank) {
    own_->apply_variant(state, name, owner, rank);
  }

  // For a rank that does not hold what it wrote: a replica, or one of another count.

  /// Those of the `needed` parts to ask the main rank for. It leaves out an item of which the rank
  /// needs far more than its share, since such messages would crowd the store.
  [[nodiscard]] PartNumbers to_ask_for(PartNumbers needed) const;
  /// On the main rank: the answer.
  [[nodiscard]] Excerpt excerpt_of(const PartNumbers& asked) const;
  /// Takes the answer. It is called at most once.
  void add(const Excerpt& excerpt);

 private:
  struct PartFile {
    CheckpointReader* reader;
    std::string name;
  };

  /// Opens the checkpoint as `excerpt` shows it, and notes where the parts are.
  std::unique_ptr<CheckpointReader> open(const Excerpt& excerpt);
  CheckpointReader& whole();
  PartFile file_of(const std::string& item, std::size_t part);

  Disk disk_;
  Entry place_;  ///< Only a path, a name and a tier.
  Verify method_;
  std::uint64_t download_budget_;
  std::size_t ranks_;
  bool is_main_;
  std::unique_ptr<ExcerptMaker> maker_;  ///< On the main rank, unless it is alone.
  Summary summary_;
  RankShare share_;
  Fetch fetch_;

  std::unique_ptr<CheckpointReader> own_;
  std::unique_ptr<CheckpointReader> added_;
  std::map<std::pair<std::string, std::size_t>, PartFile> parts_;  ///< By item and number.
  std::mutex mutex_;                                               ///< For `whole_`.
  std::unique_ptr<CheckpointReader> whole_;
};

}  // namespace stepkeep
