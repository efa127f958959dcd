#pragma once

// A file system in memory that knows what a power cut could do to it.

#include <functional>
#include <limits>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "io/file_system.hpp"

namespace stepkeep::test {

/// Files and folders, as programs see them and as stable storage holds them. It grants no more than
/// POSIX does: syncing a file saves its bytes but not its name, and syncing a folder saves the
/// names in it but nothing that they lead to.
class DiskState {
 public:
  /// States that a power cut could leave. Each unsynced creation, rename and removal is kept or
  /// dropped by itself, and unsynced bytes are kept, dropped, cut short or garbled. Every subset of
  /// up to `exhaustive` changes is tried; of more, all, none, each alone and all but each.
  [[nodiscard]] std::vector<DiskState> after_power_cuts(std::size_t exhaustive) const;
  /// The state in which nothing unsynced has survived.
  [[nodiscard]] DiskState only_synced() const;

  /// Every path with its contents. A folder's path ends in '/'.
  [[nodiscard]] std::map<std::string, std::string_view> contents() const;

 private:
  friend class SimulatedDisk;

  using Id = std::size_t;
  using Place = std::pair<Id, std::string>;  ///< A folder and a name in it.
  using Names = std::map<Place, Id>;
  using Bytes = std::shared_ptr<const std::string>;

  struct Node {
    bool is_folder = false;
    Bytes bytes = std::make_shared<const std::string>();
    Bytes synced = bytes;
    std::optional<Id> original{};  ///< Of a hard link, which is a node of its own.
  };
  /// A creation has no `from`, and a removal no `to`.
  struct Change {
    Id node;
    std::optional<Place> from;
    std::optional<Place> to;
  };
  enum class Unsynced : std::uint8_t { kept, dropped, cut_short, garbled };

  static void apply(const Change& change, Names& names);
  [[nodiscard]] DiskState outcome(const std::vector<bool>& kept, Unsynced bytes) const;
  void collect(Id folder, const std::string& path,
               std::map<std::string, std::string_view>& found) const;

  std::vector<Node> nodes_{{.is_folder = true}};
  Names names_;
  Names synced_names_;
  std::vector<Change> unsynced_;
};

/// The FileSystem seam over a DiskState. It has no symbolic links, and its locks exclude nobody.
class SimulatedDisk final : public FileSystem {
 public:
  explicit SimulatedDisk(DiskState state = {}) : state_(std::move(state)) {}

  /// A sync for which this returns false reports success and does nothing.
  std::function<bool(const Path& path)> heeds_sync = [](const Path&) { return true; };
  /// No read or write moves more bytes than this.
  std::size_t longest_transfer = std::numeric_limits<std::size_t>::max();

  /// What a killed process would leave, unsynced changes included.
  [[nodiscard]] DiskState state() const;
  [[nodiscard]] int open_files() const;
  /// Changes what is stored, under all of the file's names.
  void damage(const Path& path, const std::string& bytes);

  std::unique_ptr<File> open(const Path& path) override;
  std::unique_ptr<File> create(const Path& path, IfTaken if_taken, std::uint64_t bytes) override;
  std::unique_ptr<File> lock(const Path& path) override;
  FileKind kind(const Path& path, Links links) override;
  std::vector<std::string> list(const Path& folder) override;
  void make_folder(const Path& folder) override;
  void sync_folder(const Path& folder) override;
  void rename(const Path& from, const Path& to, IfTaken if_taken) override;
  void link(const Path& from, const Path& to) override;
  bool is_same_file(const Path& left, const Path& right) override;
  void remove(const Path& path) override;

 private:
  class OpenFile;
  using Id = DiskState::Id;

  [[nodiscard]] std::optional<Id> find(const Path& path) const;
  [[nodiscard]] Id file_of(Id node) const { return state_.nodes_[node].original.value_or(node); }
  [[nodiscard]] Id existing(const Path& path) const;
  [[nodiscard]] DiskState::Place place_of(const Path& path) const;
  [[nodiscard]] std::vector<std::string> names_in(Id folder) const;
  Id add(const Path& path, bool is_folder);
  void change(const DiskState::Change& change);

  mutable std::mutex mutex_;
  DiskState state_;
  int open_files_ = 0;
};

}  // namespace stepkeep::test
