#include "store/checkpoint/read_entry.hpp"

#include "format/limits.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

/// A file's text, or the damage that keeps it from being read.
struct Text {
  std::string text;
  std::optional<Error> damage;

  Text(Disk disk, const Path& path) {
    try {
      text = disk.read_text(path, limits::text_bytes);
    } catch (const Error& error) {
      if (!is_absent(error) && !is_damage(error.code())) throw;
      damage =
          is_absent(error) ? Error(ErrorCode::file_list_mismatch, cat(path, " is missing")) : error;
    }
  }

  [[nodiscard]] std::string_view get() const {
    if (damage) throw Error(*damage);
    return text;
  }

  bool operator==(const Text& other) const { return text == other.text; }
};

void require_same_files(const Entry& entry) {
  std::vector<std::string> unshared;
  for (const auto& [file, size] : entry.manifest.files) {
    if (!entry.checksums.contains(file)) unshared.push_back(file);
  }
  for (const auto& [file, digest] : entry.checksums) {
    if (file != names::manifest && !entry.manifest.files.contains(file)) unshared.push_back(file);
  }
  if (!unshared.empty()) {
    fail(ErrorCode::file_list_mismatch, entry.path / names::checksums, " and ", names::manifest,
         " list different files: ", join(unshared));
  }
}

void parse_into(Entry& entry, const Text& manifest, const Text& checksums) {
  const auto manifest_path = entry.path / names::manifest;
  const auto checksums_path = entry.path / names::checksums;
  entry.checksums = parse_checksums(checksums.get(), checksums_path.native());
  const auto digest = entry.checksums.find(names::manifest);
  if (digest == entry.checksums.end()) {
    fail(ErrorCode::file_list_mismatch, checksums_path, " does not list ", names::manifest);
  }
  if (digest->second != sha256(manifest.get())) {
    fail(ErrorCode::checksum_mismatch, manifest_path, " does not have the checksum that ",
         names::checksums, " records");
  }
  entry.manifest = parse_manifest(manifest.get(), manifest_path.native());
  entry.manifest_bytes = manifest.text.size();
  require_same_files(entry);
}

/// Either file alone can vouch for a folder whose other one is destroyed. Another tool's intact
/// manifest.json and SHA256SUMS do not.
bool is_ours(const Text& manifest, const Text& checksums) {
  if (looks_like_manifest(manifest.text)) return true;
  const auto line = cat("  ", names::manifest, '\n');
  return checksums.text.find(line) != std::string::npos &&
         checksums.text.find(sha256(manifest.text) + line) == std::string::npos;
}

}  // namespace

std::optional<Entry> read_entry(Disk disk, const Path& folder) {
  const Text manifest(disk, folder / names::manifest);
  const Text checksums(disk, folder / names::checksums);
  if (!is_ours(manifest, checksums)) return std::nullopt;
  const auto name = (folder.has_filename() ? folder : folder.parent_path()).filename().string();
  try {
    Entry entry{.path = folder, .name = name};
    parse_into(entry, manifest, checksums);
    return entry;
  } catch (const Error& error) {
    if (is_damage(error.code()) && disk.exists(folder / names::unfinished)) return std::nullopt;
    // A live writer may have finished, replaced or pruned it between the two reads.
    const bool is_steady = Text(disk, folder / names::manifest) == manifest &&
                           Text(disk, folder / names::checksums) == checksums;
    if (!is_steady) return read_entry(disk, folder);
    return Entry{.path = folder, .name = name, .problem = error};
  }
}

bool is_still_there(Disk disk, const Entry& entry) {
  const auto now = read_entry(disk, entry.path);
  return now && (now->problem || now->manifest.id == entry.manifest.id);
}

}  // namespace stepkeep
