#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>

#include "policy/history.hpp"
#include "store/checkpoint/checked_file.hpp"

namespace stepkeep {

/// Throws Error{not_found} if `error`, from reading one of the entry's files, only shows that a
/// live writer has taken the checkpoint away.
void rule_out_a_race(Disk disk, const Entry& entry, const Error& error);

/// Opens and verifies one checkpoint's files. Safe from any thread.
///
/// The items' files stay open from first use, so what has been verified is what is read, even if a
/// live writer prunes or replaces the folder in between. Past 256 files, it opens the others for
/// each read. Where a file is gone with its checkpoint, as in a bucket, reading it throws
/// Error{not_found}.
class CheckpointFiles {
 public:
  /// Throws the entry's `problem`.
  CheckpointFiles(Disk disk, Entry entry, Verify method);

  [[nodiscard]] const Entry& entry() const { return entry_; }

  /// If the file has chunk digests or is in a bucket, each read verifies what it returns.
  SharedFile use(const std::string& name);
  /// Turns that off, for a look at the headers of a checkpoint that may be damaged.
  void read_unverified() { verifies_reads_ = false; }
  /// Those that `use` has given since the last call.
  std::vector<std::string> take_used();
  /// Those of `names` whose reads would not verify what they return, so that `verify` must.
  [[nodiscard]] std::vector<std::string> unchecked(std::vector<std::string> names);
  /// Opens the items' files now. For that it may take a quarter of the descriptors that the process
  /// may have.
  void hold_all();

  /// Lets `verify` keep so many bytes of a bucket's files in memory, which spares their readers a
  /// second download.
  void keep_downloads(std::uint64_t bytes) { download_budget_ = bytes; }
  /// Has `fetch` called with the name of each file that is needed and not there, before that
  /// counts as damage. It is set while no other thread uses the files.
  void fetch_absent_with(std::function<void(const std::string& name)> fetch) {
    fetch_ = std::move(fetch);
  }

  /// What SHA256SUMS lists, or nothing unless that is to be checked. Throws damage.
  Checksums sha256_sums();
  /// Spares it the reading of SHA256SUMS. `sums` cover the files that the entry lists.
  void set_sha256_sums(Checksums sums) { sha256_sums_ = std::move(sums); }

  /// Verifies whole files, several at a time, unless that has been done. Throws damage, naming the
  /// file.
  void verify(std::vector<std::string> names, std::size_t threads, const Progress& progress = {});
  void rule_out_a_race(const Error& error) const {
    stepkeep::rule_out_a_race(disk_, entry_, error);
  }

 private:
  struct Usable {
    SharedFile file;
    CheckedFile* checked = nullptr;  ///< What is behind `file`, if its reads verify.
  };

  [[nodiscard]] SharedFile open(const std::string& name);
  void hold_downloads(const std::vector<std::string>& names, const Progress& progress);
  SharedFile hold(const std::string& name);
  Usable prepare(const std::string& name);
  /// What the whole file is checked against: its SHA-256, if that is asked for and recorded, and
  /// the commit file's digest.
  std::vector<std::string> recorded_digests(const std::string& name);
  Checksums read_sha256_sums();
  std::optional<ChunkDigests> read_digests(const std::string& name);
  void sort_largest_first(std::vector<std::string>& names) const;

  Disk disk_;
  Entry entry_;
  Verify method_;

  bool is_remote_;
  bool verifies_reads_ = true;
  std::uint64_t download_budget_ = 0;
  std::function<void(const std::string&)> fetch_;

  std::recursive_mutex mutex_;
  std::size_t most_open_ = 256;
  std::map<std::string, SharedFile> held_;
  std::map<std::string, Usable> usable_;
  std::set<std::string> downloaded_;
  std::set<std::string> used_;
  std::set<std::string> verified_;
  std::optional<Checksums> sha256_sums_;
};

}  // namespace stepkeep
