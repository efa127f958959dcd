#include "transfer/checkpoint_reader.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <ranges>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "transfer/chunk_map.hpp"
#include "transfer/read_entry.hpp"
#include "transfer/slices.hpp"

namespace stepkeep {
namespace {

bool may_belong_to_an_item(const std::string& file) { return file.find('/') == std::string::npos; }

}  // namespace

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

SharedFile CheckpointReader::use(const std::string& name) {
  used_.insert(name);
  if (const auto found = held_.find(name); found != held_.end()) return found->second;
  auto file = open(name);
  if (held_.size() < most_open_) return held_.emplace(name, file).first->second;
  return std::make_shared<const InputFile>(disk_.open_lazily(file->path()));
}

void CheckpointReader::verify(std::size_t threads, const Progress& progress,
                              const RankInfo& rank_info) {
  const auto listed = std::views::keys(entry_.manifest.files);
  const auto files = largest_first({listed.begin(), listed.end()});
  std::vector<std::string> share;
  for (std::size_t i = rank_info.rank; i < files.size(); i += rank_info.size)
    share.push_back(files[i]);
  verify_files(share, threads, progress);
}

void CheckpointReader::verify_used(std::size_t threads) {
  std::vector<std::string> files;
  std::ranges::set_difference(std::exchange(used_, {}), verified_, std::back_inserter(files));
  verify_files(largest_first(files), threads, {});
  verified_.insert(files.begin(), files.end());
  used_.clear();
}

void CheckpointReader::open_files() {
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0) most_open_ = limit.rlim_cur / 4;
  const auto listed = std::views::keys(entry_.manifest.files);
  for (const auto& name : largest_first({listed.begin(), listed.end()})) {
    try {
      if (may_belong_to_an_item(name)) use(name);
    } catch (const Error& error) {
      rule_out_a_race(error);
      if (!is_damage(error.code())) throw;  // Damage counts only for the item that it is in.
    }
  }
  used_.clear();
}

State CheckpointReader::verified_item(const std::string& name, std::size_t threads,
                                      std::int64_t owner) {
  used_.clear();
  auto state = item(name, owner);
  verify_used(threads);
  return state;
}

std::vector<Tensor> CheckpointReader::verified_tensors(const std::string& file,
                                                       std::size_t threads) {
  verify_files({file}, threads, {});
  return read_tensors(file, [&](const auto& name) { return use(name); });
}

std::vector<std::string> CheckpointReader::largest_first(std::vector<std::string> files) const {
  std::ranges::stable_sort(files, std::greater{},
                           [&](const std::string& name) { return entry_.manifest.files.at(name); });
  return files;
}

void CheckpointReader::verify_files(const std::vector<std::string>& files, std::size_t threads,
                                    const Progress& progress) try {
  for (const auto& name : files) {
    if (may_belong_to_an_item(name)) use(name);
  }
  parallel_for(files.size(), ChunkMap::files_at_once(threads), [&](std::size_t index) {
    const auto& name = files[index];
    const auto file = held_.contains(name) ? held_.at(name) : open(name);
    require_digest(entry_.path / name, hash_file(*file, progress), entry_.checksums.at(name));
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

State CheckpointReader::item(const std::string& name, std::int64_t owner) {
  const auto& record = entry_.manifest.items.at(name);
  const auto owners = record.owners();
  if (!owners.contains(owner)) {
    fail(ErrorCode::state_mismatch, entry_.path, " has no part of ", item_label(name), " for ",
         record.sharing == Sharing::per_position ? "position " : "rank ", owner);
  }
  auto state = read_parts(record, owner);
  if (record.sliced || record.parts.size() > owners.size()) {
    state.tensors = join_slices(std::move(state.tensors), cat(entry_.path / name));
  }
  return state;
}

State CheckpointReader::read_parts(const ItemRecord& record, std::int64_t owner) try {
  State state;
  for (const auto& part : record.parts) {
    if (part.owner != owner) continue;
    if (!part.tensors.empty()) {
      std::ranges::move(read_tensors(part.tensors, [&](const auto& file) { return use(file); }),
                        std::back_inserter(state.tensors));
    }
    if (!part.value.empty() && (state.value.is_null() || record.sharing == Sharing::partitioned)) {
      const auto file = use(part.value);
      merge_values(state.value,
                   parse_json(file->read_all(limits::text_bytes), file->path().native()));
    }
  }
  return state;
} catch (const Error& error) {
  rule_out_a_race(error);
  throw;
}

}  // namespace stepkeep
