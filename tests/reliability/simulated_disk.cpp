#include "reliability/simulated_disk.hpp"

#include <algorithm>
#include <cstring>
#include <random>
#include <set>

#include "support/watched_files.hpp"

namespace stepkeep::test {
namespace {

/// Which of `count` changes survive.
std::set<std::vector<bool>> subsets(std::size_t count, std::size_t exhaustive) {
  std::set<std::vector<bool>> chosen;
  for (const bool most : {false, true}) {
    chosen.emplace(count, most);
    for (std::size_t odd = 0; odd < count; ++odd) {
      std::vector kept(count, most);
      kept[odd] = !most;
      chosen.insert(kept);
    }
  }
  for (std::size_t bits = 0; count <= exhaustive && bits >> count == 0; ++bits) {
    std::vector kept(count, false);
    for (std::size_t i = 0; i < count; ++i) kept[i] = (bits >> i & 1U) != 0;
    chosen.insert(kept);
  }
  return chosen;
}

/// The size has reached the disk, but one block holds whatever was there before.
std::string garbled(std::string bytes) {
  constexpr std::size_t block = 32;
  std::minstd_rand random(bytes.size());
  const auto begin = random() % std::max<std::size_t>(bytes.size() / block, 1) * block;
  for (auto i = begin; i < std::min(begin + block, bytes.size()); ++i) {
    bytes[i] = static_cast<char>(random());
  }
  return bytes;
}

}  // namespace

void DiskState::apply(const Change& change, Names& names) {
  std::erase_if(names, [&](const auto& name) { return name.second == change.node; });
  if (change.to) names[*change.to] = change.node;
}

DiskState DiskState::outcome(const std::vector<bool>& kept, Unsynced bytes) const {
  DiskState next;
  next.names_ = synced_names_;
  for (std::size_t i = 0; i < kept.size(); ++i) {
    if (kept[i]) apply(unsynced_[i], next.names_);
  }
  next.synced_names_ = next.names_;
  next.nodes_ = nodes_;
  for (auto& node : next.nodes_) {
    if (node.bytes == node.synced || bytes == Unsynced::dropped) {
      node.bytes = node.synced;
    } else if (bytes != Unsynced::kept) {
      node.bytes = std::make_shared<const std::string>(
          bytes == Unsynced::garbled ? garbled(*node.bytes)
                                     : node.bytes->substr(0, node.bytes->size() / 2));
    }
    node.synced = node.bytes;
  }
  return next;
}

std::vector<DiskState> DiskState::after_power_cuts(std::size_t exhaustive) const {
  const auto is_unsynced = [&](Id id) { return nodes_[id].bytes != nodes_[id].synced; };
  std::vector fates{Unsynced::dropped};
  if (std::ranges::any_of(synced_names_, is_unsynced, &Names::value_type::second) ||
      std::ranges::any_of(unsynced_, is_unsynced, &Change::node)) {
    fates.insert(fates.end(), {Unsynced::kept, Unsynced::cut_short, Unsynced::garbled});
  }
  std::vector<DiskState> states;
  for (const auto& kept : subsets(unsynced_.size(), exhaustive)) {
    for (const auto fate : fates) states.push_back(outcome(kept, fate));
  }
  return states;
}

DiskState DiskState::only_synced() const { return outcome({}, Unsynced::dropped); }

std::map<std::string, std::string_view> DiskState::contents() const {
  std::map<std::string, std::string_view> found;
  collect(0, "/", found);
  return found;
}

void DiskState::collect(Id folder, const std::string& path,
                        std::map<std::string, std::string_view>& found) const {
  for (auto name = names_.lower_bound({folder, ""});
       name != names_.end() && name->first.first == folder; ++name) {
    const auto& node = nodes_[name->second];
    const auto inner = path + name->first.second + (node.is_folder ? "/" : "");
    found.emplace(inner, *node.bytes);
    if (node.is_folder) collect(name->second, inner, found);
  }
}

class SimulatedDisk::OpenFile final : public File {
 public:
  /// The caller holds the disk's mutex.
  OpenFile(SimulatedDisk& disk, Id id, Path path) : disk_(&disk), id_(id), path_(std::move(path)) {
    ++disk.open_files_;
  }
  ~OpenFile() override { OpenFile::close(); }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;

  std::size_t read(std::uint64_t offset, std::span<std::byte> out) override {
    const std::scoped_lock guard(disk_->mutex_);
    const auto& bytes = *node().bytes;
    return bytes.copy(reinterpret_cast<char*>(out.data()),
                      std::min(out.size(), disk_->longest_transfer),
                      std::min(offset, bytes.size()));
  }
  std::size_t write(std::span<const std::byte> in) override {
    const std::scoped_lock guard(disk_->mutex_);
    const std::string part(reinterpret_cast<const char*>(in.data()),
                           std::min(in.size(), disk_->longest_transfer));
    node().bytes = std::make_shared<const std::string>(*node().bytes + part);
    return part.size();
  }
  std::uint64_t size() override {
    const std::scoped_lock guard(disk_->mutex_);
    return node().bytes->size();
  }
  void sync() override {
    if (!disk_->heeds_sync(path_)) return;
    const std::scoped_lock guard(disk_->mutex_);
    node().synced = node().bytes;
  }
  void close() override {
    const std::scoped_lock guard(disk_->mutex_);
    if (std::exchange(is_open_, false)) --disk_->open_files_;
  }

 private:
  DiskState::Node& node() {
    if (!is_open_) throw_errno(EBADF);
    return disk_->state_.nodes_[id_];
  }

  SimulatedDisk* disk_;
  Id id_;
  Path path_;
  bool is_open_ = true;
};

DiskState SimulatedDisk::state() const {
  const std::scoped_lock guard(mutex_);
  return state_;
}

int SimulatedDisk::open_files() const {
  const std::scoped_lock guard(mutex_);
  return open_files_;
}

std::optional<SimulatedDisk::Id> SimulatedDisk::find(const Path& path) const {
  Id id = 0;
  for (const auto& part : path) {
    if (part.empty() || part.is_absolute()) continue;
    const auto name = state_.names_.find({id, part.native()});
    if (name == state_.names_.end()) return std::nullopt;
    id = name->second;
  }
  return id;
}

SimulatedDisk::Id SimulatedDisk::existing(const Path& path) const {
  const auto id = find(path);
  if (!id) throw_errno(ENOENT);
  return *id;
}

DiskState::Place SimulatedDisk::place_of(const Path& path) const {
  const auto folder = existing(path.parent_path());
  if (!state_.nodes_[folder].is_folder) throw_errno(ENOTDIR);
  return {folder, path.filename()};
}

std::vector<std::string> SimulatedDisk::names_in(Id folder) const {
  std::vector<std::string> names;
  for (const auto& [place, id] : state_.names_) {
    if (place.first == folder) names.push_back(place.second);
  }
  return names;
}

SimulatedDisk::Id SimulatedDisk::add(const Path& path, bool is_folder) {
  if (find(path)) throw_errno(EEXIST);
  const auto id = state_.nodes_.size();
  change({.node = id, .from = {}, .to = place_of(path)});
  state_.nodes_.push_back({.is_folder = is_folder});
  return id;
}

void SimulatedDisk::change(const DiskState::Change& change) {
  DiskState::apply(change, state_.names_);
  state_.unsynced_.push_back(change);
}

std::unique_ptr<File> SimulatedDisk::open(const Path& path) {
  const std::scoped_lock guard(mutex_);
  const auto id = existing(path);
  return state_.nodes_[id].is_folder ? nullptr : std::make_unique<OpenFile>(*this, id, path);
}

std::unique_ptr<File> SimulatedDisk::create(const Path& path, IfTaken if_taken, std::uint64_t) {
  const std::scoped_lock guard(mutex_);
  const auto old = if_taken == IfTaken::overwrite ? find(path) : std::nullopt;
  if (old) state_.nodes_[*old].bytes = std::make_shared<const std::string>();
  return std::make_unique<OpenFile>(*this, old ? *old : add(path, false), path);
}

std::unique_ptr<File> SimulatedDisk::lock(const Path& path) {
  return create(path, IfTaken::overwrite, 0);
}

FileKind SimulatedDisk::kind(const Path& path, Links) {
  const std::scoped_lock guard(mutex_);
  const auto id = find(path);
  if (!id) return FileKind::absent;
  return state_.nodes_[*id].is_folder ? FileKind::folder : FileKind::file;
}

std::vector<std::string> SimulatedDisk::list(const Path& folder) {
  const std::scoped_lock guard(mutex_);
  return names_in(existing(folder));
}

void SimulatedDisk::make_folder(const Path& folder) {
  const std::scoped_lock guard(mutex_);
  add(folder, true);
}

void SimulatedDisk::sync_folder(const Path& folder) {
  if (!heeds_sync(folder)) return;
  const std::scoped_lock guard(mutex_);
  const auto id = existing(folder);
  std::vector<DiskState::Change> left;
  for (const auto& change : state_.unsynced_) {
    if ((change.from && change.from->first == id) || (change.to && change.to->first == id)) {
      DiskState::apply(change, state_.synced_names_);
      // Its earlier moves can no longer show, nor can what came and went in a removed folder.
      std::erase_if(left, [&](const auto& earlier) {
        const auto& place = earlier.to ? earlier.to : earlier.from;
        const bool is_move = earlier.to && earlier.from;
        return earlier.node == change.node ||
               (!change.to && !is_move && place->first == change.node);
      });
    } else {
      left.push_back(change);
    }
  }
  state_.unsynced_ = std::move(left);
}

void SimulatedDisk::rename(const Path& from, const Path& to, IfTaken if_taken) {
  const std::scoped_lock guard(mutex_);
  const auto id = existing(from);
  if (const auto old = find(to)) {
    if (if_taken == IfTaken::fail) throw_errno(EEXIST);
    if (!names_in(*old).empty()) throw_errno(ENOTEMPTY);
  }
  change({.node = id, .from = place_of(from), .to = place_of(to)});
}

void SimulatedDisk::link(const Path& from, const Path& to) {
  const std::scoped_lock guard(mutex_);
  auto node = state_.nodes_[existing(from)];
  node.original = file_of(existing(from));
  const auto id = add(to, false);
  state_.nodes_[id] = std::move(node);
}

bool SimulatedDisk::is_same_file(const Path& left, const Path& right) {
  const std::scoped_lock guard(mutex_);
  return find(left) && find(right) && file_of(existing(left)) == file_of(existing(right));
}

void SimulatedDisk::damage(const Path& path, const std::string& bytes) {
  const std::scoped_lock guard(mutex_);
  for (Id id = 0; id < state_.nodes_.size(); ++id) {
    auto& node = state_.nodes_[id];
    if (file_of(id) == file_of(existing(path)))
      node.synced = node.bytes = std::make_shared<const std::string>(bytes);
  }
}

void SimulatedDisk::remove(const Path& path) {
  const std::scoped_lock guard(mutex_);
  const auto id = existing(path);
  if (!names_in(id).empty()) throw_errno(ENOTEMPTY);
  change({.node = id, .from = place_of(path), .to = {}});
}

}  // namespace stepkeep::test
