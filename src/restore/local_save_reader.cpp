#include "restore/local_save_reader.hpp"

#include <thread>

#include "format/names.hpp"
#include "ranks/move_files.hpp"

namespace stepkeep {
namespace {

/// A node's failing disk is a reason to fall back, as damage is. The home's failing disk is not.
template <class Work>
auto on_nodes(const Work& work) try {
  return work();
} catch (const Error& error) {
  if (error.code() != ErrorCode::io) throw;
  fail(ErrorCode::file_list_mismatch, error.what());
}

Round fetching() { return {"the fetching of a local save"}; }

}  // namespace

LocalSaveReader::LocalSaveReader(const LocalTier& tier, const std::string& name, Disk disk,
                                 Coordinator& ranks, const Interrupt& interrupt)
    : tier_(tier), disk_(disk), ranks_(ranks), interrupt_(interrupt) {
  on_nodes([&] {
    open(name);
    fetch({});
  });
}

void LocalSaveReader::open(const std::string& name) {
  const auto& folder = tier_.folder();
  const auto& seat = tier_.seat();
  const Round round{"the look for a local save's manifest"};
  // The sizes of the manifest and its sums, from each node that has both files.
  const auto report = [&] {
    const auto entry = seat.index == 0 ? folder.entry_of(name) : std::nullopt;
    if (!entry) return std::pair<std::uint64_t, std::uint64_t>();
    return std::pair<std::uint64_t, std::uint64_t>(entry->manifest_bytes,
                                                   entry->bytes_of(names::checksums));
  };
  const auto transfers = ranks_.scatter(
      round, report, [&](const auto& sizes) { return plan_manifests(sizes, tier_.nodes()); });
  ranks_.on_all(round, [&] { tier_.move(transfers, folder.path() / name); });
  ranks_.on_all(round, [&] {
    auto found = folder.entry_of(name);
    if (!found) fail(ErrorCode::malformed, folder.path() / name, " has no good manifest");
    entry_ = std::move(*found);
    held_ = folder.share_of(entry_, seat.index, seat.count);
  });
  // Any rank of a node may read any file there, so none stays that is not verified.
  ranks_.on_all(round, [&] {
    CheckpointFiles files(disk_, entry_, Verify::fast);
    const auto progress = interrupt_.while_reading();
    std::erase_if(held_, [&](const std::string& file) {
      try {
        files.verify({file}, ranks_.threads(), progress);
        return false;
      } catch (const Error& error) {
        if (!is_damage(error.code()) && error.code() != ErrorCode::io) throw;
        disk_.remove(entry_.path / file);
        return true;
      }
    });
  });
}

void LocalSaveReader::on_all(const Round& round, CheckpointFiles& files,
                             const std::function<void()>& work) {
  std::exception_ptr
      fetch_failure;  // A fetch fails on every rank, and none takes another round then.
  files.fetch_absent_with([&, caller = std::this_thread::get_id()](const std::string& name) {
    if (std::this_thread::get_id() != caller) return;
    try {
      if (!fetch_failure) fetch_wanted({name});
    } catch (...) {
      fetch_failure = std::current_exception();
    }
  });
  std::exception_ptr work_failure;
  try {
    work();
  } catch (...) {
    work_failure = std::current_exception();
  }
  files.fetch_absent_with(nullptr);
  if (fetch_failure) std::rethrow_exception(fetch_failure);
  for (bool is_needed = true; is_needed;) is_needed = fetch_wanted({});  // By the other ranks.
  ranks_.on_all(round, [&] {
    if (work_failure) std::rethrow_exception(work_failure);
  });
}

bool LocalSaveReader::fetch_wanted(const FileNames& wanted) {
  if (!ranks_.any(fetching(), [&] { return !wanted.empty(); })) return false;
  on_nodes([&] { fetch(wanted); });
  return true;
}

void LocalSaveReader::fetch(const FileNames& wanted) {
  const auto plan = [&](auto reports) {
    std::vector<FileNames> held;
    std::vector<FileNames> also;
    for (auto& [own, more] : reports) {
      held.push_back(std::move(own));
      also.push_back(std::move(more));
    }
    return plan_fetches(entry_, files_to_restore(entry_, also, tier_.nodes()), held, tier_.nodes());
  };
  const auto transfers = ranks_.scatter(fetching(), [&] { return std::pair(held_, wanted); }, plan);
  ranks_.on_all(fetching(), [&] { tier_.move(transfers, entry_.path); });
  ranks_.on_all(fetching(), [&] {
    std::vector<std::string> received;
    for (const auto& transfer : transfers) {
      if (transfer.to == ranks_.rank_info().rank) received.push_back(transfer.name);
    }
    CheckpointFiles(disk_, entry_, Verify::fast)
        .verify(received, ranks_.threads(), interrupt_.while_reading());
    held_.insert(received.begin(), received.end());
  });
}

}  // namespace stepkeep
