#pragma once

#include <vector>

#include "format/layout.hpp"
#include "io/disk.hpp"
#include "policy/history.hpp"
#include "stepkeep/settings.hpp"

namespace stepkeep {

/// What one rank has written of a checkpoint.
struct Contribution {
  std::map<std::string, ItemRecord> items{};
  std::map<std::string, FileRecord> files{};  ///< By path.
  std::string unhealthy{};
  std::map<std::string, Json> outlines{};  ///< See `CheckpointPlan`.
  std::map<std::string, ItemPart> variants{};
  /// The files that differ from the one that they were to share, each with that one's folder.
  std::map<std::string, std::string> unshared{};
  std::string why_called_off{};  ///< If set, the files may be wrong, so nothing is published.
};

/// The text of each item's index of slices. It holds for as long as the ranks' slices stay the
/// same.
using SliceIndexes = std::map<std::string, std::string>;

/// A checkpoint whose files are being put together in the folder `staged`.
class Draft {
 public:
  /// It gets SHA256SUMS under `verify=sha256`. `settings` must outlive it.
  Draft(Disk disk, Path staged, Entry begun, const Settings& settings)
      : entry(std::move(begun)), disk_(disk), staged_(std::move(staged)), settings_(settings) {}

  /// Adds the ranks' records. From their outlines, if they have sent any, it checks the slices and
  /// renews `indexes`. Throws Error{invalid_use} for slices that do not add up.
  void add(std::vector<Contribution> contributions, SliceIndexes& indexes);
  /// Adds whatever else is in the folder, which all ranks share, and makes it durable.
  void adopt_files(std::size_t threads);
  /// Writes the `indexes` and the manifest, so that all but the commit file is durable. Throws
  /// Error{unhealthy} where `on_nan` refuses.
  Entry complete(const SliceIndexes& indexes) &&;

  Entry entry;

 private:
  void add(Contribution share);
  void add_file(const std::string& name, FileRecord record);
  void write_file(const std::string& name, std::string_view text);
  [[nodiscard]] bool has_sha256_sums() const { return settings_.verify == Verify::sha256; }

  Disk disk_;
  Path staged_;
  const Settings& settings_;
  Checksums sha256_sums_;
};

}  // namespace stepkeep
