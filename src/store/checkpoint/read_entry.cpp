#include "store/checkpoint/read_entry.hpp"

#include "format/limits.hpp"
#include "format/names.hpp"
#include "format/shedding_note.hpp"

namespace stepkeep {
namespace {

/// A file's text, or the damage that keeps it from being read.
struct Text {
  std::string text;
  std::optional<Error> damage;
  bool is_there = true;

  Text(Disk disk, const Path& path) {
    try {
      text = disk.read_text(path, limits::text_bytes);
    } catch (const Error& error) {
      if (!is_absent(error) && !is_damage(error.code())) throw;
      is_there = !is_absent(error);
      damage = is_there ? error : Error(ErrorCode::file_list_mismatch, cat(path, " is missing"));
    }
  }

  [[nodiscard]] std::string_view get() const {
    if (damage) throw Error(*damage);
    return text;
  }

  void replace(std::string other) {
    text = std::move(other);
    damage.reset();
  }

  bool operator==(const Text& other) const { return text == other.text; }
};

/// The two files that say what a checkpoint is.
struct Texts {
  Text manifest;
  Text checksums;
  Hash hash = Hash::xxh128;

  Texts(Disk disk, const Path& folder)
      : manifest(disk, folder / names::manifest), checksums(disk, folder / names::checksums) {
    if (checksums.is_there) return;
    Text of_format_1(disk, folder / names::sha256_sums);
    if (!of_format_1.is_there && manifest.text.find("\"stepkeep/1\"") == std::string::npos) return;
    checksums = std::move(of_format_1);
    hash = Hash::sha256;
  }

  bool operator==(const Texts&) const = default;
};

void require_same_files(const Entry& entry) {
  std::vector<std::string> unshared;
  for (const auto& [file, size] : entry.manifest.files) {
    if (!entry.checksums.contains(file)) unshared.push_back(file);
  }
  for (const auto& [file, digest] : entry.checksums) {
    if (file != names::manifest && file != names::sha256_sums &&
        !entry.manifest.files.contains(file))
      unshared.push_back(file);
  }
  if (!unshared.empty()) {
    fail(ErrorCode::file_list_mismatch, entry.path / list_file(entry.checksums), " and ",
         names::manifest, " list different files: ", join(unshared));
  }
}

void parse_into(Entry& entry, const Texts& texts) {
  const auto& [manifest, checksums, hash] = texts;
  const auto manifest_path = entry.path / names::manifest;
  const auto checksums_path = entry.path / list_file(hash);
  entry.checksums = parse_checksums(checksums.get(), hash, checksums_path.native());
  const auto digest = entry.checksums.find(names::manifest);
  if (digest == entry.checksums.end()) {
    fail(ErrorCode::file_list_mismatch, checksums_path, " does not list ", names::manifest);
  }
  if (digest->second != digest_text(hash, manifest.get())) {
    fail(ErrorCode::checksum_mismatch, manifest_path, " does not have the checksum that ",
         list_file(hash), " records");
  }
  entry.manifest = parse_manifest(manifest.get(), manifest_path.native());
  if (hash == Hash::sha256 && entry.manifest.version > 1)
    fail(ErrorCode::file_list_mismatch, entry.path / names::checksums, " is missing");
  entry.manifest_bytes = manifest.text.size();
  require_same_files(entry);
}

/// Either file alone can vouch for a folder whose other one is destroyed. Another tool's intact
/// manifest.json and checksums do not.
bool is_ours(const Texts& texts) {
  const auto& manifest = texts.manifest.text;
  const auto& checksums = texts.checksums.text;
  return looks_like_manifest(manifest) ||
         (checksums.find(cat("  ", names::manifest, '\n')) != std::string::npos &&
          !vouches_for(checksums, names::manifest, manifest));
}

/// The checkpoint as it will be, if its files are being rewritten for shedding. SHA256SUMS may be
/// on either side of that, so it does not count meanwhile.
std::optional<Entry> read_shedding_note(Disk disk, Entry entry, Texts texts) try {
  const auto note = parse_shedding_note(Text(disk, entry.path / names::shedding).text);
  if (!note) return std::nullopt;
  texts.manifest.replace(note->manifest);
  texts.checksums.replace(note->checksums);
  texts.hash = note->hash();
  parse_into(entry, texts);
  entry.checksums.erase(std::string(names::sha256_sums));
  return entry;
} catch (const Error& error) {
  if (!is_damage(error.code())) throw;
  return std::nullopt;
}

}  // namespace

std::string_view commit_file_in(Disk disk, const Path& folder) {
  return disk.exists(folder / names::checksums) ? names::checksums : names::sha256_sums;
}

std::optional<Entry> read_entry(Disk disk, const Path& folder) {
  const Texts texts(disk, folder);
  if (!is_ours(texts)) return std::nullopt;
  const auto name = (folder.has_filename() ? folder : folder.parent_path()).filename().string();
  try {
    Entry entry{.path = folder, .name = name};
    parse_into(entry, texts);
    return entry;
  } catch (const Error& error) {
    if (is_damage(error.code()) && disk.exists(folder / names::unfinished)) return std::nullopt;
    if (auto shed = read_shedding_note(disk, {.path = folder, .name = name}, texts)) return shed;
    // A live writer may have finished, replaced, shed or pruned it between the two reads.
    if (Texts(disk, folder) != texts) return read_entry(disk, folder);
    return Entry{.path = folder, .name = name, .problem = error};
  }
}

bool is_still_there(Disk disk, const Entry& entry) {
  const auto now = read_entry(disk, entry.path);
  return now && (now->problem || is_same_save(*now, entry));
}

}  // namespace stepkeep
