#include "store/checkpoint/shed.hpp"

#include <boost/json/value_from.hpp>

#include "base/parallel.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "policy/shedding.hpp"
#include "store/checkpoint/read_entry.hpp"

namespace stepkeep {
namespace {

std::string read_verified_text(Disk disk, const Entry& entry, std::string_view name) {
  auto text = disk.try_read_text(entry.path / name, limits::text_bytes).value_or("");
  const auto& recorded = entry.checksums.find(name)->second;
  require_digest(entry.path / name, digest_text(hash_of(recorded), text), recorded);
  return text;
}

/// It edits the stored manifest, which so keeps its format, and any field that is unknown here.
SheddingNote note_for(Disk disk, const Entry& entry, const std::vector<std::string>& items,
                      std::vector<std::string> files) {
  auto manifest = parse_json(read_verified_text(disk, entry, names::manifest), entry.path.native());
  for (const auto& item : items) manifest.at("items").as_object().stable_erase(item);
  auto sizes = entry.manifest.files;
  for (const auto& file : files) sizes.erase(file);
  manifest.as_object()["files"] = boost::json::value_from(sizes);
  manifest.as_object()["shed"] = boost::json::value_from(items);

  SheddingNote note{.manifest = dump_json_file(manifest), .removed = std::move(files)};
  const auto reduced = [&](Checksums checksums) {
    for (const auto& file : note.removed) checksums.erase(file);
    auto& digest = checksums[std::string(names::manifest)];
    digest = digest_text(hash_of(digest), note.manifest);
    return checksums;
  };
  auto checksums = reduced(entry.checksums);
  if (entry.has_sha256_sums()) {
    const auto text = read_verified_text(disk, entry, names::sha256_sums);
    note.sha256_sums =
        encode_checksums(reduced(parse_checksums(text, Hash::sha256, names::sha256_sums)));
    checksums[std::string(names::sha256_sums)] = digest_text(Hash::xxh128, note.sha256_sums);
  }
  note.checksums = encode_checksums(checksums);
  return note;
}

/// A backup may have a link to the file, so it is written in place only where nothing is renamed.
/// One that is right already is left alone: if all are, readers no longer go by the note.
void rewrite(Disk disk, const Path& path, std::string_view text) {
  const bool has_folders = disk.traits(path).has_folders;
  if (has_folders) disk.remove(path.parent_path() / names::draft(path.filename().native()));
  if (disk.try_read_text(path, limits::text_bytes) != text) {
    has_folders ? disk.replace_file(path, text) : disk.overwrite_file(path, text);
  } else if (has_folders) {
    disk.open(path).sync();
    disk.sync_folder(path.parent_path());
  }
}

/// The manifest comes first. From then on the checkpoint reads as shed.
void carry_out(Disk disk, const Path& folder, const SheddingNote& note,
               const std::function<void()>& fence) {
  fence();
  rewrite(disk, folder / names::manifest, note.manifest);
  fence();
  if (!note.sha256_sums.empty()) rewrite(disk, folder / names::sha256_sums, note.sha256_sums);
  rewrite(disk, folder / list_file(note.hash()), note.checksums);
  constexpr std::size_t removals_at_once = 16;
  parallel_for(note.removed.size(), disk.traits(folder).reads_by_request ? removals_at_once : 1,
               [&](std::size_t index) { disk.remove(folder / note.removed[index]); });
  disk.sync_folder(folder);
  disk.remove(folder / names::shedding);
}

}  // namespace

std::optional<Shedding> plan_shedding(Disk disk, const Entry& entry) {
  Shedding plan{.entry = entry, .items = training_state_of(entry.manifest)};
  if (plan.items.empty()) return std::nullopt;

  Manifest leaving{.files = entry.manifest.files};
  for (const auto& item : plan.items) leaving.items[item] = entry.manifest.items.at(item);
  auto staying = entry.manifest;
  for (const auto& item : plan.items) staying.items.erase(item);
  const auto kept = files_of_items(staying);
  std::vector<std::string> files;
  for (const auto& [file, part] : files_of_items(leaving)) {
    if (kept.contains(file)) continue;
    files.push_back(file);
    plan.bytes += entry.bytes_of(file);
  }
  plan.note = note_for(disk, entry, plan.items, std::move(files));
  return plan;
}

void shed(Disk disk, const Shedding& plan, const std::function<void()>& fence) {
  const auto& folder = plan.entry.path;
  fence();
  try {
    disk.overwrite_file(folder / names::shedding, encode_shedding_note(plan.note));
    disk.sync_folder(folder);
    carry_out(disk, folder, plan.note, fence);
  } catch (const Error&) {
    best_effort([&] { settle_shedding(disk, folder, true, fence); });
    throw;
  }
}

void settle_shedding(Disk disk, const Path& folder, bool is_only_writer,
                     const std::function<void()>& fence) {
  const auto text = disk.try_read_text(folder / names::shedding, limits::text_bytes);
  if (!text) return;
  const auto note = parse_shedding_note(*text);
  const auto entry = read_entry(disk, folder);
  if (note && entry && entry->is_shed()) {
    carry_out(disk, folder, *note, fence);
    return;
  }
  if (note && !is_only_writer) return;
  fence();
  disk.remove(folder / names::draft(names::manifest));
  disk.sync_folder(folder);
  disk.remove(folder / names::shedding);
}

}  // namespace stepkeep
