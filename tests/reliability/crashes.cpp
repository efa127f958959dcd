#include "reliability/crashes.hpp"

#include "base/text.hpp"
#include "format/names.hpp"
#include "reliability/audit.hpp"
#include "reliability/effort.hpp"
#include "reliability/fingerprint.hpp"

namespace stepkeep::test {
namespace {

bool changes_a_folder(std::string_view call) {
  return call == "create" || call == "link" || call == "make_folder" || call == "rename" ||
         call == "remove";
}

bool changes_the_disk(std::string_view call) {
  return changes_a_folder(call) || call == "write" || call == "sync" || call == "sync_folder";
}

}  // namespace

std::vector<Crashes::Moment> Crashes::record(const World& start,
                                             const std::function<void(Process&)>& act) const {
  std::mutex mutex;
  std::vector<Moment> moments;
  std::string last_change = "at start-up";
  Process process(start);
  process.files.before = [&](std::string_view call, const Path& path) {
    if (!changes_the_disk(call)) return;
    const std::scoped_lock guard(mutex);
    moments.push_back({cat("before ", call, ' ', path), process.world()});
    if (changes_a_folder(call)) last_change = cat("after ", call, ' ', path);
    // Without a lock, recovery begins once the job has taken the run.
    if (call == "create" && path.filename() == names::owner) last_change = "at start-up";
  };
  process.disk.heeds_sync = [&](const Path& path) {
    const std::scoped_lock guard(mutex);
    return heeds_sync(cat(path, ' ', last_change));
  };
  act(process);
  moments.push_back({"at the end", process.world()});
  return moments;
}

void Crashes::audit(const Moment& crash) try {
  ++counts_.states;
  audit_restart(crash.world);
} catch (const std::exception& error) {
  throw BrokenPromise(cat(crash.name, ": ", error.what(), listing(crash.world.disk)));
}

/// Returns the states that are new.
std::vector<Crashes::Moment> Crashes::cut_power(const Moment& moment) {
  std::vector<Moment> cuts;
  for (auto& disk : moment.world.disk.after_power_cuts(by_effort(0, 3, 6))) {
    if (!audited_.emplace(moment.world.ledger, fingerprint(disk)).second) continue;
    auto& cut = cuts.emplace_back(Moment{cat("power cut ", moment.name), moment.world});
    cut.world.disk = std::move(disk);
    audit(cut);
  }
  return cuts;
}

void Crashes::crash_recovery(const Moment& crash) {
  for (auto& moment : record(crash.world, carry_on)) {
    ++counts_.recovery_points;
    moment.name += cat(", following a ", crash.name);
    cut_power(moment);
  }
}

Crashes::Counts Crashes::run(const Scenario& scenario) {
  const auto is_due = [](int number, int one_in) { return one_in > 0 && number % one_in == 0; };
  std::vector<Moment> to_recover;
  int calls = 0;
  int cuts = 0;
  for (const auto& moment : record(scenario.prepare(), scenario.act)) {
    if (!is_due(++calls, depth_.points)) continue;
    const Moment kill{cat("kill ", moment.name), moment.world};
    audit(kill);
    if (is_due(++counts_.points, depth_.kills)) to_recover.push_back(kill);
    for (auto& cut : cut_power(moment)) {
      if (is_due(++cuts, depth_.cuts)) to_recover.push_back(std::move(cut));
    }
  }
  for (const auto& crash : to_recover) crash_recovery(crash);
  return counts_;
}

}  // namespace stepkeep::test
