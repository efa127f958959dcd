#include "transfer/checkpoint_reader.hpp"

#include <algorithm>
#include <ranges>

#include "fail.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "store/catalog.hpp"
#include "transfer/chunk_map.hpp"
#include "transfer/parallel.hpp"

namespace stepkeep {

CheckpointReader::CheckpointReader(Disk disk, Entry entry) : disk_(disk), entry_(std::move(entry)) {
  if (entry_.problem) throw Error(*entry_.problem);
}

SharedFile CheckpointReader::open(const std::string& name) const {
  const auto path = entry_.path / name;
  const auto listed = entry_.manifest.files.find(name);
  if (listed == entry_.manifest.files.end()) {
    fail(ErrorCode::file_list_mismatch, path, " is needed, but the manifest does not list it");
  }
  SharedFile file;
  try {
    file = std::make_shared<const InputFile>(disk_.open(path));
  } catch (const Error& error) {
    if (!is_absent(error)) throw;
    fail(ErrorCode::file_list_mismatch, path, " is missing");
  }
  if (file->size() != listed->second) {
    fail(ErrorCode::checksum_mismatch, path, " has ", file->size(), " bytes, but was saved with ",
         listed->second);
  }
  return file;
}

SharedFile CheckpointReader::held(const std::string& name) {
  const auto found = held_.find(name);
  return found != held_.end() ? found->second : held_.emplace(name, open(name)).first->second;
}

void CheckpointReader::verify(std::size_t threads, const Progress& progress) {
  const auto files = std::views::keys(entry_.manifest.files);
  verify_files({files.begin(), files.end()}, threads, progress);
}

State CheckpointReader::verified_item(const std::string& name, std::size_t threads) {
  auto state = item(name);
  const auto files = std::views::keys(held_);
  verify_files({files.begin(), files.end()}, threads, {});
  return state;
}

std::vector<Tensor> CheckpointReader::verified_tensors(const std::string& file,
                                                       std::size_t threads) {
  verify_files({file}, threads, {});
  return read_tensors(file, [&](const auto& name) { return held(name); });
}

void CheckpointReader::verify_files(std::vector<std::string> files, std::size_t threads,
                                    const Progress& progress) try {
  for (const auto& name : files) {
    // Tracked folders can hold more files than a process may have open.
    if (name.find('/') == std::string::npos) held(name);
  }
  std::ranges::sort(files, std::greater{},
                    [&](const std::string& name) { return entry_.manifest.files.at(name); });
  parallel_for(files.size(), ChunkMap::files_at_once(threads), [&](std::size_t index) {
    const auto& name = files[index];
    const auto file = held_.contains(name) ? held_.at(name) : open(name);
    const auto digest = hash_file(*file, progress);
    if (digest != entry_.checksums.at(name)) {
      fail(ErrorCode::checksum_mismatch, file->path(), " has the SHA-256 ", digest, ", but ",
           names::checksums, " records ", entry_.checksums.at(name));
    }
  });
} catch (const Error& error) {
  rule_out_a_race(error);
  throw;
}

void CheckpointReader::rule_out_a_race(const Error& error) const {
  // NFS calls a file stale once another host has deleted it.
  const bool may_be_gone = is_damage(error.code()) || error.cause().value() == ESTALE;
  if (!may_be_gone || is_still_there(disk_, entry_)) return;
  fail(ErrorCode::not_found, entry_.path, " was pruned or replaced while it was being read; ",
       "try again");
}

State CheckpointReader::item(const std::string& name) try {
  const auto& record = entry_.manifest.items.at(name);
  State state;
  if (!record.tensors.empty()) {
    state.tensors = read_tensors(record.tensors, [&](const auto& file) { return held(file); });
  }
  if (!record.value.empty()) {
    const auto file = held(record.value);
    state.value = parse_json(file->read_all(limits::text_bytes), file->path().native());
  }
  return state;
} catch (const Error& error) {
  rule_out_a_race(error);
  throw;
}

}  // namespace stepkeep
