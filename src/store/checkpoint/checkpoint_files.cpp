#include "store/checkpoint/checkpoint_files.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <ranges>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "store/checkpoint/download.hpp"
#include "store/checkpoint/read_entry.hpp"
#include "tensor/chunk_map.hpp"

namespace stepkeep {
namespace {

/// What one thread verifies of a file at a go. It is long enough for the system to read ahead.
constexpr std::uint64_t range_bytes = std::uint64_t{64} << 20U;

bool may_belong_to_an_item(const std::string& file) { return file.find('/') == std::string::npos; }

bool is_gone(Disk disk, const Entry& entry) {
  // Most nodes hold files of a local save without its manifest. The folder's name has its id.
  if (entry.tier == Entry::local_tier) return !disk.exists(entry.path);
  if (!disk.traits(entry.path).reads_by_request) return !is_still_there(disk, entry);
  const auto now = read_entry(Disk(disk.file_system().uncached()), entry.path);
  if (!now) return true;
  // A bucket's folder goes one object at a time, so half of the entry may be left.
  return now->problem ? now->problem->code() == ErrorCode::file_list_mismatch
                      : !is_same_save(*now, entry);
}

/// Rules out a race at each read that fails. Tensors keep it after their CheckpointFiles has gone.
class PrunableFile final : public File {
 public:
  PrunableFile(SharedFile file, Disk disk, const Entry& entry)
      : file_(std::move(file)),
        disk_(disk),
        folder_(entry.path),
        tier_(entry.tier),
        id_(entry.manifest.id),
        shed_(entry.manifest.shed) {}

  std::size_t read(std::uint64_t offset, std::span<std::byte> out) override try {
    if (offset >= size()) return 0;
    out = out.first(std::min(out.size(), size() - offset));
    file_->read(offset, out);
    return out.size();
  } catch (const Error& error) {
    Entry entry{.path = folder_, .tier = tier_};
    entry.manifest.id = id_;
    entry.manifest.shed = shed_;
    rule_out_a_race(disk_, entry, error);
    throw;
  }
  std::size_t write(std::span<const std::byte> /*in*/) override {
    throw std::system_error(std::make_error_code(std::errc::bad_file_descriptor));
  }
  std::uint64_t size() override { return file_->size(); }
  void sync() override {}
  void close() override {}

 private:
  SharedFile file_;
  Disk disk_;
  Path folder_;
  std::size_t tier_;
  std::string id_;
  std::vector<std::string> shed_;
};

}  // namespace

void rule_out_a_race(Disk disk, const Entry& entry, const Error& error) {
  // NFS calls a file stale once another host has deleted it.
  const bool may_be_gone =
      is_damage(error.code()) || is_absent(error) || error.cause().value() == ESTALE;
  if (!may_be_gone || !is_gone(disk, entry)) return;
  fail(ErrorCode::not_found, entry.path, " was pruned or replaced while it was being read; ",
       "try again");
}

CheckpointFiles::CheckpointFiles(Disk disk, Entry entry, Verify method)
    : disk_(disk),
      entry_(std::move(entry)),
      method_(method),
      is_remote_(disk.traits(entry_.path).reads_by_request) {
  if (entry_.problem) throw Error(*entry_.problem);
}

SharedFile CheckpointFiles::open(const std::string& name) {
  const auto path = entry_.path / name;
  if (!entry_.checksums.contains(name)) {
    fail(ErrorCode::file_list_mismatch, path, " is needed, but the manifest does not list it");
  }
  if (fetch_ && !disk_.exists(path)) fetch_(name);
  SharedFile file;
  try {
    file = std::make_shared<const InputFile>(disk_.open(path));
  } catch (const Error& error) {
    if (!is_absent(error)) throw;
    fail(ErrorCode::file_list_mismatch, path, " is missing");
  }
  if (file->size() != entry_.bytes_of(name)) {
    fail(ErrorCode::checksum_mismatch, path, " has ", file->size(), " bytes, but was saved with ",
         entry_.bytes_of(name));
  }
  return file;
}

SharedFile CheckpointFiles::hold(const std::string& name) {
  if (const auto found = held_.find(name); found != held_.end()) return found->second;
  auto file = open(name);
  if (is_remote_ || held_.size() < most_open_) return held_.emplace(name, file).first->second;
  return std::make_shared<const InputFile>(disk_.open_lazily(file->path()));
}

Checksums CheckpointFiles::read_sha256_sums() {
  const std::string name(names::sha256_sums);
  const auto file = open(name);
  auto sums =
      parse_checksums(file->read_all(limits::text_bytes), Hash::sha256, file->path().native());
  require_digests(*file, {entry_.checksums.at(name)});
  for (const auto& [listed, digest] : entry_.checksums) {
    if (listed != name && !sums.contains(listed))
      fail(ErrorCode::file_list_mismatch, file->path(), " does not list ", listed);
  }
  const std::string manifest(names::manifest);
  require_digests(*open(manifest), {sums.at(manifest)});
  return sums;
}

Checksums CheckpointFiles::sha256_sums() try {
  if (method_ != Verify::sha256 || !entry_.has_sha256_sums()) return {};
  const std::scoped_lock guard(mutex_);
  if (!sha256_sums_) sha256_sums_ = read_sha256_sums();
  return *sha256_sums_;
} catch (const Error& error) {
  rule_out_a_race(error);
  throw;
}

std::vector<std::string> CheckpointFiles::recorded_digests(const std::string& name) {
  if (method_ != Verify::sha256 || !entry_.has_sha256_sums() || name == names::sha256_sums)
    return {entry_.checksums.at(name)};
  const std::scoped_lock guard(mutex_);
  if (!sha256_sums_) sha256_sums_ = read_sha256_sums();
  return {sha256_sums_->at(name), entry_.checksums.at(name)};
}

/// Damage to the digests costs only time: that of the whole file then decides.
std::optional<ChunkDigests> CheckpointFiles::read_digests(const std::string& name) try {
  const auto beside = names::digests_file(name);
  if (method_ == Verify::sha256 || !entry_.manifest.files.contains(beside)) return std::nullopt;
  const auto file = held_.contains(beside) ? held_.at(beside) : open(beside);
  return ChunkDigests::parse(file->read_all(limits::text_bytes), entry_.manifest.files.at(name),
                             entry_.checksums.at(name));
} catch (const Error& error) {
  if (!is_damage(error.code())) throw;
  return std::nullopt;
}

CheckpointFiles::Usable CheckpointFiles::prepare(const std::string& name) {
  const std::scoped_lock guard(mutex_);
  if (const auto found = usable_.find(name); found != usable_.end()) return found->second;
  Usable usable{hold(name)};
  if (!verifies_reads_) return usable;
  // What a bucket sends a second time may not be what it sent first.
  const bool is_steady = !is_remote_ || downloaded_.contains(name);
  if (!is_steady && usable.file->size() <= ChunkDigests::chunk_bytes) {
    usable.file = download({usable.file}, {}).front();
    require_digests(*usable.file, recorded_digests(name));
  } else if (auto digests = read_digests(name); digests || !is_steady) {
    auto checked = std::make_unique<CheckedFile>(usable.file, std::move(digests),
                                                 recorded_digests(name), is_steady);
    usable.checked = checked.get();
    usable.file = std::make_shared<const InputFile>(entry_.path / name, std::move(checked));
  }
  return usable_[name] = usable;
}

SharedFile CheckpointFiles::use(const std::string& name) {
  const auto file = prepare(name).file;
  const std::scoped_lock guard(mutex_);
  used_.insert(name);
  return std::make_shared<const InputFile>(file->path(),
                                           std::make_unique<PrunableFile>(file, disk_, entry_));
}

std::vector<std::string> CheckpointFiles::take_used() {
  const std::scoped_lock guard(mutex_);
  const auto used = std::exchange(used_, {});
  return {used.begin(), used.end()};
}

void CheckpointFiles::hold_downloads(const std::vector<std::string>& names,
                                     const Progress& progress) {
  const std::scoped_lock guard(mutex_);
  std::vector<SharedFile> files;
  for (const auto& name : names) {
    const auto bytes = entry_.manifest.files.at(name);
    if (!may_belong_to_an_item(name) || usable_.contains(name) || bytes > download_budget_)
      continue;
    download_budget_ -= bytes;
    files.push_back(hold(name));
  }
  for (const auto& copy : download(files, progress)) {
    held_[copy->path().filename()] = copy;
    downloaded_.insert(copy->path().filename());
  }
}

std::vector<std::string> CheckpointFiles::unchecked(std::vector<std::string> names) try {
  std::erase_if(names, [&](const std::string& name) {
    return may_belong_to_an_item(name) && prepare(name).checked != nullptr;
  });
  return names;
} catch (const Error& error) {
  rule_out_a_race(error);
  throw;
}

void CheckpointFiles::hold_all() {
  const std::scoped_lock guard(mutex_);
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0) most_open_ = limit.rlim_cur / 4;
  const auto listed = std::views::keys(entry_.manifest.files);
  std::vector<std::string> names(listed.begin(), listed.end());
  sort_largest_first(names);
  for (const auto& name : names) {
    try {
      if (may_belong_to_an_item(name)) hold(name);
    } catch (const Error& error) {
      rule_out_a_race(error);
      if (!is_damage(error.code())) throw;  // Damage counts only for the item that it is in.
    }
  }
}

void CheckpointFiles::sort_largest_first(std::vector<std::string>& names) const {
  std::ranges::stable_sort(names, std::greater{},
                           [&](const std::string& name) { return entry_.bytes_of(name); });
}

void CheckpointFiles::verify(std::vector<std::string> names, std::size_t threads,
                             const Progress& progress) try {
  struct Task {
    const std::string* name;
    Usable usable;
    std::vector<std::string> recorded{};
    std::uint64_t begin = 0;
  };
  {
    const std::scoped_lock guard(mutex_);
    std::erase_if(names, [&](const std::string& name) { return verified_.contains(name); });
  }
  sort_largest_first(names);
  if (is_remote_) hold_downloads(names, progress);
  std::vector<Task> tasks;
  for (const auto& name : names) {
    const auto usable = may_belong_to_an_item(name) ? prepare(name) : Usable{};
    tasks.push_back({&name, usable, recorded_digests(name)});
    if (usable.checked == nullptr || !usable.checked->has_digests()) continue;
    for (auto begin = range_bytes; begin < usable.file->size(); begin += range_bytes)
      tasks.push_back({&name, usable, {}, begin});
  }
  std::ranges::stable_sort(tasks, {}, &Task::begin);
  parallel_for(tasks.size(), ChunkMap::files_at_once(threads), [&](std::size_t index) {
    const auto& [name, usable, recorded, begin] = tasks[index];
    const auto file = usable.file ? usable.file : open(*name);
    if (usable.checked != nullptr) {
      usable.checked->verify(begin, std::min(begin + range_bytes, file->size()), progress);
    } else {
      require_digests(*file, recorded, progress);
    }
  });
  const std::scoped_lock guard(mutex_);
  verified_.insert(names.begin(), names.end());
} catch (const Error& error) {
  rule_out_a_race(error);
  throw;
}

}  // namespace stepkeep
