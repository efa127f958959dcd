#pragma once

// Every name that stepkeep puts on disk is built and recognised here.

#include <cstddef>
#include <string>
#include <string_view>

#include "stepkeep/settings.hpp"
#include "stepkeep/stateful.hpp"

namespace stepkeep::names {

// In a checkpoint.
inline constexpr std::string_view manifest = "manifest.json";
/// The commit file, which lists all others.
inline constexpr std::string_view checksums = "XXH128SUMS";
/// Optional. In format 1, it is the commit file.
inline constexpr std::string_view sha256_sums = "SHA256SUMS";
inline constexpr std::string_view assets = "assets";
/// Flags a folder that is being written or deleted in place.
inline constexpr std::string_view unfinished = ".stepkeep-unfinished";
/// See `SheddingNote`.
inline constexpr std::string_view shedding = ".stepkeep-shedding";
/// The item whose tensors are weights, whatever their roles.
inline constexpr std::string_view model = "model";

/// What stands for the item in the names below, where it is saved in several parts.
std::string part(std::string_view item, Sharing sharing, std::size_t index);
std::string value_file(std::string_view item);
std::string tensor_file(std::string_view item);
std::string shard_file(std::string_view item, std::size_t index, std::size_t count);
std::string index_file(std::string_view item);
/// The index that would list this file, or an empty string if it has no shard's name.
std::string index_of_shard(std::string_view file);
std::string slice_index_file(std::string_view item);
/// Lists the tensors of its item that a variant lacks.
std::string without_file(std::string_view variant);
/// The file with the chunk digests of a tensor file, and the way back, which gives any other name
/// as it is.
std::string digests_file(std::string_view tensor_file);
std::string_view without_digests_suffix(std::string_view name);
bool is_index_file(std::string_view name);
bool is_tensor_file(std::string_view name);

// In a run folder.
inline constexpr std::string_view set_aside = "set-aside";
inline constexpr std::string_view exports = "exports";
inline constexpr std::string_view lock = ".stepkeep-lock";
inline constexpr std::string_view journal = ".stepkeep-journal.json";
/// Names the job that owns the run, where no lock can.
inline constexpr std::string_view owner = ".stepkeep-job";
/// Before the name of a checkpoint that is being replaced.
inline constexpr std::string_view replaced_prefix = ".stepkeep-replaced-";

// In a bucket.

inline constexpr std::string_view bucket_scheme = "s3://";
inline bool is_address(const std::filesystem::path& path) {
  return path.native().starts_with(bucket_scheme);
}
/// In place of the commit file, in a folder whose upload must never be committed.
inline constexpr std::string_view closed_mark = "closed\n";
/// What the names of the journal and of the bucket's index start with.
inline constexpr std::string_view own_prefix = ".stepkeep-";
/// A copy of every manifest and commit file, which spares a start two requests for each.
inline constexpr std::string_view bucket_index = ".stepkeep-index";
/// Flags a checkpoint's folder while it is being uploaded or deleted, and says whose that is.
inline constexpr std::string_view claim = ".stepkeep-upload";
/// In format 1 it has this name, and stays after the commit.
inline constexpr std::string_view format_1_claim = ".stepkeep-claim";
/// The folder for the checkpoint `id` if `taken` others have had its name, and the way back.
std::string with_spare_mark(std::string_view name, std::string_view id, int taken);
std::string without_spare_mark(std::string_view name, std::string_view id);

// In `local_dir`.

/// Before a digest of the run's `dir`, in the name of its folder there.
inline constexpr std::string_view node_folder_prefix = "stepkeep-";
/// Before a job's number, in the name of its note in that folder.
inline constexpr std::string_view note_prefix = ".stepkeep-job-";

/// Whether no checkpoint can have this name, so that a scan need not look inside.
bool is_hidden(std::string_view name);
/// A new name for something half written or half deleted, which the next writer may remove.
std::string scratch();
/// The scratch name under which new contents for the file `name` are written.
std::string draft(std::string_view name);
bool is_scratch(std::string_view name);
/// Sixteen random hex digits, drawn from no generator that training could be using.
std::string random_id();

/// Whether `path` is relative, stays inside its folder and can stand in a list of checksums.
bool is_inner_path(std::string_view path);

// Each of these returns what is wrong with a name that a user chose, or an empty string.
std::string item_name_problem(std::string_view name);
/// For tracked files and writers. It may have slashes.
std::string writer_name_problem(std::string_view name);
/// For a tag, a checkpoint's folder or the pointer file.
std::string entry_name_problem(std::string_view name);

/// The `name` setting: text around one `{step}` or `{step:08d}`.
class Pattern {
 public:
  /// Throws Error{invalid_setting}.
  explicit Pattern(std::string_view pattern);

  [[nodiscard]] std::string format(Step step) const;
  [[nodiscard]] bool matches(std::string_view name) const;

 private:
  std::string prefix_;
  std::string suffix_;
  std::size_t width_ = 0;
};

}  // namespace stepkeep::names
