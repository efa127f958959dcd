#pragma once

// From the words of a command line to runs, checkpoints and settings. Nothing here writes.

#include <string>
#include <vector>

#include "cli/commands.hpp"
#include "store/bucket_files.hpp"
#include "store/lookup.hpp"
#include "transfer/checkpoint_reader.hpp"

namespace stepkeep::cli {

/// A typed path, read as the setting `dir` is.
Path resolve(const std::string& path);

/// A path to read from, which may be in a bucket.
class Source {
 public:
  explicit Source(const std::string& typed);

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] Disk disk() const { return files_ ? Disk(*files_) : Disk(); }

 private:
  Path path_;
  std::unique_ptr<Bucket> bucket_;
  std::unique_ptr<BucketFiles> files_;
};

/// `base` with the flags that stand for settings, checked as a Checkpointer checks them.
Settings with_flags(Settings base, const Arguments& arguments);

/// Throws unless `dir` is a folder, and is not itself a checkpoint.
Catalog read_run(const Path& dir, Disk disk = {});
/// As `read_run`, and throws if the folder holds no checkpoint. Comes before taking the lock, which
/// would leave a file in a folder that is not stepkeep's.
Catalog read_used_run(const Path& dir);

/// The checkpoint `which` of the run `path`, or what `path` itself means if `which` is empty.
Lookup find(const std::string& path, const std::string& which);
Lookup find(const Path& place, const std::string& which, Disk disk);

/// Throws Error{not_found}, listing the items that there are, unless the checkpoint has `item`.
void require_item(const Entry& entry, const std::string& item);

/// The files that belong to no item: tracked files, and those of outside writers.
std::vector<std::string> other_files(const Manifest& manifest);

/// The item's state by name, or each of its parts under a name such as "rng[rank 1]".
std::map<std::string, State> read_parts(CheckpointReader& reader, const std::string& item);

}  // namespace stepkeep::cli
