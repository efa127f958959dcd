#pragma once

// The manifest and the commit file list the files of all ranks. So only the main rank reads them,
// and it sends every other rank just the records that it needs.

#include "policy/division.hpp"
#include "ranks/item_part.hpp"

namespace stepkeep {

struct ListedFile {
  std::uint64_t bytes = 0;
  std::string digest{};  ///< As the commit file lists it.
  std::string sha256{};  ///< As SHA256SUMS lists it, if that is to be checked.
};
using ListedFiles = std::map<std::string, ListedFile>;

/// By item: numbers of its parts.
using PartNumbers = std::map<std::string, std::set<std::size_t>>;

/// Some of a checkpoint's parts and variants, with their files. The maps are by item.
struct Excerpt {
  std::map<std::string, std::vector<std::pair<std::size_t, ItemPart>>> parts{};  ///< With numbers.
  std::map<std::string, ItemPart> variants{};
  ListedFiles files{};
};

/// What every rank needs of a checkpoint. Its size does not depend on the count of ranks.
struct Summary {
  /// Encoded. In place of its parts each item has an empty one, and at most one fingerprint.
  std::string manifest{};
  std::int64_t version = format_version;
  std::vector<std::string> shed{};
  std::string digest_of_sha256_sums{};  ///< Empty unless the commit file lists that file.
  std::map<std::string, std::size_t> part_counts{};
  Excerpt common{};  ///< The first part of each item, and the indexes of slices.
};

/// What one rank verifies, and what it reads if it holds what it held at the save.
struct RankShare {
  Excerpt excerpt{};
  std::vector<std::string> to_verify{};
  std::set<std::string> abridged{};  ///< The items of whose owner's parts it may have only some.
};

BOOST_DESCRIBE_STRUCT(ListedFile, (), (bytes, digest, sha256))
BOOST_DESCRIBE_STRUCT(Excerpt, (), (parts, variants, files))
BOOST_DESCRIBE_STRUCT(Summary, (),
                      (manifest, version, shed, digest_of_sha256_sums, part_counts, common))
BOOST_DESCRIBE_STRUCT(RankShare, (), (excerpt, to_verify, abridged))

/// Adds the record of the file, and of its chunk digests, as far as the commit file lists them.
void list_file_of(const Entry& entry, const std::string& name, ListedFiles& files);
/// Makes `entry` list the files.
void add_files(Entry& entry, const ListedFiles& files);

/// Makes the excerpts of a checkpoint, each in a time that depends on its own size alone.
class ExcerptMaker {
 public:
  /// `entry` must outlive it. `sha256_sums` are empty unless they are to be checked.
  ExcerptMaker(const Entry& entry, Checksums sha256_sums);

  [[nodiscard]] Summary summary() const;
  /// `positions` and the result are by rank.
  [[nodiscard]] std::vector<RankShare> shares(const std::vector<int>& positions) const;
  [[nodiscard]] Excerpt parts(const PartNumbers& wanted) const;

 private:
  void add_item(const std::string& item, const std::vector<int>& positions,
                std::vector<RankShare>& shares) const;
  void add_part(Excerpt& excerpt, const std::string& item, std::size_t number) const;
  /// Null stands for the files that belong to no single part.
  void add_files_of(Excerpt& excerpt, const ItemPart* part) const;
  void add_file(Excerpt& excerpt, const std::string& name) const;

  const Entry& entry_;
  Checksums sha256_sums_;
  std::multimap<const ItemPart*, std::string> files_;
};

/// The checkpoint as far as `summary` and `excerpt` tell. `entry` gives its path, name and tier.
Entry entry_from(Entry entry, const Summary& summary, const Excerpt& excerpt);

}  // namespace stepkeep
