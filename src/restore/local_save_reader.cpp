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

/// One rank's part in a fetch.
struct Fetches {
  std::vector<Transfer> transfers;
  ListedFiles listed;  ///< The records of what it receives.
};
BOOST_DESCRIBE_STRUCT(Fetches, (), (transfers, listed))

Round fetching() { return {"the fetching of a local save"}; }

}  // namespace

LocalSaveReader::LocalSaveReader(const LocalTier& tier, const std::string& name, Disk disk,
                                 Coordinator& ranks, const Interrupt& interrupt)
    : tier_(tier),
      disk_(disk),
      ranks_(ranks),
      interrupt_(interrupt),
      entry_{.path = tier.folder().path() / name, .name = name, .tier = Entry::local_tier} {
  on_nodes([&] {
    fetch_manifest();
    verify_held_files();
    fetch({});
  });
}

CheckpointFiles LocalSaveReader::open(const ListedFiles& listed) const {
  Entry entry{.path = entry_.path, .name = entry_.name, .tier = entry_.tier};
  add_files(entry, listed);
  return {disk_, std::move(entry), Verify::fast};
}

void LocalSaveReader::fetch_manifest() {
  const auto& folder = tier_.folder();
  const Round round{"the look for a local save's manifest"};
  std::optional<Entry> found;
  const auto report = [&] {
    if (tier_.seat().index == 0) found = folder.entry_of(entry_.name);
    return found ? manifest_files(*found) : ManifestFiles();
  };
  const auto transfers = ranks_.scatter(round, report, [&](const auto& held) {
    return plan_manifests(held, tier_.nodes(), tier_.copies());
  });
  ranks_.on_all(round, [&] {
    tier_.move(transfers, entry_.path);
    if (!found && ranks_.is_main()) {
      found = folder.entry_of(entry_.name);
      if (!found) fail(ErrorCode::malformed, entry_.path, " has no good manifest");
    }
    if (!found) return;
    for (const auto& [file, bytes] : manifest_files(*found)) held_.insert(file);
    if (ranks_.is_main()) entry_ = std::move(*found);
  });
}

/// Any rank of a node may read any file there, so none stays that is not verified.
void LocalSaveReader::verify_held_files() {
  const Round round{"the verification of a local save"};
  FileNames share;
  const auto report = [&] {
    return share = tier_.folder().share_of(entry_.name, tier_.seat().index, tier_.seat().count);
  };
  const auto listed = ranks_.scatter(round, report, [&](const std::vector<FileNames>& shares) {
    std::vector<ListedFiles> all(shares.size());
    for (std::size_t rank = 0; rank < shares.size(); ++rank) {
      for (const auto& file : shares[rank]) list_file_of(entry_, file, all[rank]);
    }
    return all;
  });
  ranks_.on_all(round, [&] {
    auto files = open(listed);
    const auto progress = interrupt_.while_reading();
    for (const auto& file : share) {
      if (!listed.contains(file)) continue;
      try {
        files.verify({file}, ranks_.threads(), progress);
        held_.insert(file);
      } catch (const Error& error) {
        if (!is_damage(error.code()) && error.code() != ErrorCode::io) throw;
        disk_.remove(entry_.path / file);
      }
    }
  });
}

void LocalSaveReader::on_all(const Round& round, RankReader& reader,
                             const std::function<void()>& work) {
  std::exception_ptr
      fetch_failure;  // A fetch fails on every rank, and none takes another round then.
  reader.fetch_absent_with([&, caller = std::this_thread::get_id()](const std::string& name) {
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
  reader.fetch_absent_with(nullptr);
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
    std::vector<Fetches> all;
    for (auto& transfers :
         plan_fetches(entry_, files_to_restore(entry_, also, tier_.nodes()), held, tier_.nodes())) {
      ListedFiles listed;
      for (const auto& transfer : transfers) {
        // The manifest and the commit file check each other when they are read.
        if (transfer.to == std::ssize(all) && transfer.name != names::manifest)
          list_file_of(entry_, transfer.name, listed);
      }
      all.push_back({std::move(transfers), std::move(listed)});
    }
    return all;
  };
  const auto own = ranks_.scatter(fetching(), [&] { return std::pair(held_, wanted); }, plan);
  ranks_.on_all(fetching(), [&] { tier_.move(own.transfers, entry_.path); });
  ranks_.on_all(fetching(), [&] {
    FileNames received;
    std::vector<std::string> to_verify;
    for (const auto& transfer : own.transfers) {
      if (transfer.to != ranks_.rank_info().rank) continue;
      received.insert(transfer.name);
      if (own.listed.contains(transfer.name)) to_verify.push_back(transfer.name);
    }
    open(own.listed).verify(to_verify, ranks_.threads(), interrupt_.while_reading());
    held_.merge(received);
  });
}

}  // namespace stepkeep
