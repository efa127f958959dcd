#include "save/written_files.hpp"

namespace stepkeep {

void WrittenFiles::copy_into(const Path& staged, Contribution& written) const {
  constexpr std::uint64_t block_bytes = 8 << 20;
  const auto tree = disk_.walk(folder_, Links::keep);
  for (const auto& folder : tree.folders) disk_.ensure_folder(staged / folder);
  for (const auto& name : tree.files) {
    const auto source = disk_.open(folder_ / name);
    auto copy = disk_.create(staged / name, source.size());
    Sha256 hash;
    for (std::uint64_t offset = 0; offset < source.size(); offset += block_bytes) {
      const auto block = source.read_text(offset, std::min(block_bytes, source.size() - offset));
      hash.update(std::as_bytes(std::span(block)));
      copy.write(block);
    }
    copy.finish();
    written.files.emplace(name, source.size());
    written.checksums.emplace(name, hash.finish());
  }
  for (const auto& folder : tree.folders) disk_.sync_folder(staged / folder);
}

}  // namespace stepkeep
