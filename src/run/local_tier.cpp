#include "run/local_tier.hpp"

#include "format/names.hpp"
#include "ranks/move_files.hpp"
#include "ranks/store_transport.hpp"
#include "store/checkpoint/checkpoint_files.hpp"

namespace stepkeep {

BOOST_DESCRIBE_STRUCT(LocalSeries, (), (id, run_id, generation, after))

namespace {

Round look() { return {"a look at local_dir"}; }

/// Hosts may mount the run folder in different places, so the main rank's name for it counts.
std::string name_of_run(RunContext& run) {
  return run.ranks.broadcast(look(), [&] { return printable(run.settings.dir.native()); });
}

}  // namespace

LocalTier::LocalTier(RunContext& run)
    : run_(run), folder_(run.disk, run.settings.local_dir, name_of_run(run)) {
  find_nodes();
  has_transport_ = !run_.ranks.any(look(), [&] { return run_.ranks.transport() == nullptr; });
  if (run_.ranks.is_main()) choose_copies();
}

void LocalTier::find_nodes() {
  auto& ranks = run_.ranks;
  const auto rank = ranks.rank_info().rank;
  const auto attempt = ranks.broadcast(look(), names::random_id);
  const OnExit sign_out([&] { folder_.sign_out(attempt, rank); });
  ranks.on_all(look(), [&] { folder_.sign_in(attempt, rank); });
  const auto seat_all = [&](const std::vector<int>& leaders) {
    nodes_ = Nodes(leaders);
    std::vector<std::pair<std::size_t, std::size_t>> seats(leaders.size());
    for (std::size_t node = 0; node < nodes_.count(); ++node) {
      const auto& on_node = nodes_.ranks_on(node);
      for (std::size_t i = 0; i < on_node.size(); ++i) seats[on_node[i]] = {i, on_node.size()};
    }
    return seats;
  };
  std::tie(seat_.index, seat_.count) =
      ranks.scatter(look(), [&] { return folder_.lowest_signed_in(attempt, rank); }, seat_all);
}

void LocalTier::choose_copies() {
  const auto& settings = run_.settings;
  const auto wanted =
      static_cast<std::size_t>(settings.local_copies.value_or(nodes_.count() > 1 ? 2 : 1));
  copies_ = has_transport_ ? std::min(wanted, nodes_.count()) : 1;
  const auto warn = [&](std::string text) {
    run_.reporter.post({.path = settings.local_dir, .message = std::move(text)});
  };
  if (copies_ < wanted) {
    warn(cat("local saves have ", copies_ == 1 ? "one copy" : cat(copies_, " copies"), ", not ",
             wanted, ", as ",
             nodes_.count() > 1 && !has_transport_
                 ? "the program has given no transport between its ranks"
                 : cat("the job has ", count_of(nodes_.count(), "node"))));
  }
  if (!settings.local_every_steps && !settings.local_every_seconds && !settings.max_overhead)
    warn("nothing is saved here without local_every_steps, local_every_seconds or max_overhead");
}

std::vector<std::string> LocalTier::list(const std::optional<LocalSeries>& series) {
  const auto wanted = run_.ranks.broadcast(look(), [&] { return series; });
  if (!wanted) return {};
  const auto report = [&] { return seat_.index == 0 ? folder_.saves_of(*wanted) : FileNames(); };
  return run_.ranks.gather(look(), report, [](auto of_ranks) {
    FileNames all;
    for (auto& names : of_ranks) all.merge(names);
    return std::vector(all.rbegin(), all.rend());
  });
}

Entry LocalTier::open(const std::string& name) {
  auto& ranks = run_.ranks;
  const Round round{"the look for a local save's manifest"};
  // Their sizes, from each node that has both files.
  const auto report = [&] {
    const auto entry = seat_.index == 0 ? folder_.entry_of(name) : std::nullopt;
    if (!entry) return std::pair<std::uint64_t, std::uint64_t>();
    return std::pair<std::uint64_t, std::uint64_t>(entry->manifest_bytes,
                                                   encode_checksums(entry->checksums).size());
  };
  const auto transfers = ranks.scatter(
      round, report, [&](const auto& sizes) { return plan_manifests(sizes, nodes_); });
  ranks.on_all(round, [&] { move(transfers, folder_.path() / name); });
  Entry entry;
  ranks.on_all(round, [&] {
    auto found = folder_.entry_of(name);
    if (!found) fail(ErrorCode::malformed, folder_.path() / name, " has no good manifest");
    entry = std::move(*found);
    held_ = folder_.share_of(entry, seat_.index, seat_.count);
  });
  // Any rank of a node may read any file there, so none stays that is not verified.
  ranks.on_all(round, [&] {
    CheckpointFiles files(run_.disk, entry, run_.settings.verify);
    const auto progress = run_.interrupt.while_reading();
    std::erase_if(held_, [&](const std::string& file) {
      try {
        files.verify({file}, run_.threads(), progress);
        return false;
      } catch (const Error& error) {
        if (!is_damage(error.code()) && error.code() != ErrorCode::io) throw;
        run_.disk.remove(entry.path / file);
        return true;
      }
    });
  });
  return entry;
}

void LocalTier::fetch(const Entry& entry, const FileNames& missed) {
  auto& ranks = run_.ranks;
  const Round round{"the fetching of a local save"};
  const auto plan = [&](auto reports) {
    std::vector<FileNames> held;
    std::vector<FileNames> also;
    for (auto& [own, more] : reports) {
      held.push_back(std::move(own));
      also.push_back(std::move(more));
    }
    return plan_fetches(entry, files_to_restore(entry.manifest, also, nodes_), held, nodes_);
  };
  const auto transfers = ranks.scatter(round, [&] { return std::pair(held_, missed); }, plan);
  ranks.on_all(round, [&] { move(transfers, entry.path); });
  ranks.on_all(round, [&] {
    std::vector<std::string> received;
    for (const auto& transfer : transfers) {
      if (transfer.to == ranks.rank_info().rank) received.push_back(transfer.name);
    }
    CheckpointFiles(run_.disk, entry, run_.settings.verify)
        .verify(received, run_.threads(), run_.interrupt.while_reading());
    held_.insert(received.begin(), received.end());
  });
}

void LocalTier::move(const std::vector<Transfer>& transfers, const Path& folder) const {
  if (transfers.empty()) return;
  best_effort([&] { folder_.create(); });  // A rank that fails here must still take part.
  StoreTransport through_store(run_.ranks.messenger());
  move_files(has_transport_ ? *run_.ranks.transport() : through_store, run_.ranks.rank_info().rank,
             transfers, run_.disk, folder);
}

void LocalTier::keep_only(const std::string& name) const noexcept {
  if (seat_.index == 0) best_effort([&] { folder_.keep_only(name); });
}

}  // namespace stepkeep
