#include "save/written_files.hpp"

#include "store/checkpoint/hash_file.hpp"
#include "store/copy_files.hpp"

namespace stepkeep {

void WrittenFiles::copy_into(const Path& staged, bool with_sha256, Contribution& written) const {
  const auto tree = disk_.walk(folder_, Links::keep);
  for (const auto& folder : tree.folders) disk_.ensure_folder(staged / folder);
  std::vector<FileToCopy> files;
  for (const auto& name : tree.files) {
    if (written.files.contains(name))
      fail(ErrorCode::invalid_use, "a writer has made the file ", name, ", which is an item's");
    const auto& record = written.files[name] = record_file(disk_.open(folder_ / name), with_sha256);
    files.push_back({name, record.bytes, record.xxh128});
  }
  copy_files(files, disk_, folder_, disk_, staged);
}

}  // namespace stepkeep
