#include "save/written_files.hpp"

#include "store/copy_files.hpp"

namespace stepkeep {

void WrittenFiles::copy_into(const Path& staged, Contribution& written) const {
  const auto tree = disk_.walk(folder_, Links::keep);
  for (const auto& folder : tree.folders) disk_.ensure_folder(staged / folder);
  std::vector<FileToCopy> files;
  for (const auto& name : tree.files) {
    files.push_back({name, disk_.open(folder_ / name).size(), ""});
    written.files.emplace(name, files.back().bytes);
  }
  written.checksums.merge(copy_files(files, disk_, folder_, disk_, staged));
}

}  // namespace stepkeep
