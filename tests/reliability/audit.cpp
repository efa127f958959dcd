#include "reliability/audit.hpp"

#include "base/text.hpp"
#include "format/names.hpp"
#include "format/pointer.hpp"

namespace stepkeep::test {
namespace {

template <class... Parts>
void require(bool holds, const Parts&... otherwise) {
  if (!holds) throw std::runtime_error(cat(otherwise...));
}

struct Found {
  std::set<Stamp> live;
  std::set<Stamp> set_aside;
  std::optional<Step> best;
};

Found verify_listed(Process& reader, const Ledger& ledger) {
  Found found;
  for (const auto& info : reader.job.checkpoints.list()) {
    const auto text = Disk(reader.disk).read_text(info.path / "model.json", 100);
    const auto stamp = stamp_from(parse_json(text, info.path.native()));
    if (stamp != ledger.damaged) reader.job.checkpoints.verify(info.path);
    (info.set_aside ? found.set_aside : found.live).insert(stamp);
    if (info.best) found.best = info.step;
  }
  return found;
}

bool has_successors(const Stamp& stamp, const Found& found, const Settings& settings) {
  const auto later = std::ranges::count_if(found.live, [&](auto s) { return s.step > stamp.step; });
  const auto again = std::ranges::count_if(found.live, [&](auto s) { return s > stamp; }) - later;
  return (settings.keep_last && later >= *settings.keep_last) ||
         (settings.on_existing == OnExisting::replace && again > 0);
}

void require_promised(const Found& found, const World& world) {
  const auto& ledger = world.ledger;
  for (const auto& stamp : ledger.live) {
    require(found.live.contains(stamp) || has_successors(stamp, found, world.settings), "step ",
            stamp.step, " was promised and is not live");
  }
  for (const auto& stamp : ledger.set_aside) {
    require(found.set_aside.contains(stamp), "step ", stamp.step, " is no longer set aside");
    require(!found.live.contains(stamp), "step ", stamp.step, " was set aside and is back");
  }
  require(std::ranges::includes(found.live, ledger.leaving) ||
              std::ranges::includes(found.set_aside, ledger.leaving),
          "what was to be set aside is lost, or only half of it is");
  if (!ledger.returning.empty()) {
    const bool is_undone = std::ranges::includes(found.live, ledger.returning);
    for (const auto& stamp : is_undone ? ledger.leaving : ledger.returning) {
      require(found.set_aside.contains(stamp) && !found.live.contains(stamp),
              "an undo is half done, at step ", stamp.step);
    }
    require(is_undone || std::ranges::includes(found.live, ledger.leaving),
            "an undo has set checkpoints aside, and brought none back");
  }
  require(!ledger.best || found.best == ledger.best, "the best checkpoint is forgotten");
}

/// The folder that the pointer file names, if there is such a file.
std::optional<Path> read_pointer(const World& world) {
  const auto path = run_folder / world.settings.pointer;
  const auto contents = world.disk.contents();
  const auto file = contents.find(path);
  if (world.settings.pointer.empty() || file == contents.end()) return std::nullopt;
  return parse_pointer(path, file->second);
}

}  // namespace

Step audit_checkpoints(const World& world) {
  Process reader(world);
  auto found = verify_listed(reader, world.ledger);
  require_promised(found, world);
  for (const auto& path : world.ledger.exports) reader.job.checkpoints.verify(path);
  if (world.mount != Mount::bucket) read_pointer(world);
  if (world.ledger.damaged) found.live.erase(*world.ledger.damaged);
  return found.live.empty() ? 0 : found.live.rbegin()->step;
}

void audit_tidiness(const World& world) {
  const auto contents = world.disk.contents();
  for (const auto& [path, bytes] : contents) {
    require(path.find("/.") == std::string::npos || path == run_folder / names::lock ||
                path == run_folder / names::owner || path == run_folder / names::journal,
            path, " is left behind");
    if (Path(path).filename() != names::manifest || bytes.find("\"shed\"") == std::string::npos)
      continue;
    const auto optimizer = Path(path).parent_path() / "optimizer.safetensors";
    require(!contents.contains(optimizer), optimizer, " is shed, and left behind");
  }
}

void audit_restart(const World& world) {
  const auto newest = audit_checkpoints(world);
  Process process(world);
  carry_on(process);
  auto& job = process.job;
  require(job.step == newest + 1, "it resumed at ", job.step - 1, " and not at ", newest);
  require(job.weight() == static_cast<float>(job.step), "it resumed with other weights");

  const auto after = process.world();
  require(audit_checkpoints(after) == job.step, "the next save is not the newest");
  audit_tidiness(after);
  const auto base_of = [](Step step) {
    return run_folder / names::Pattern(Settings().name).format(step) / "base.safetensors";
  };
  require(!process.disk.is_same_file(base_of(job.step), base_of(newest)),
          "the two newest checkpoints share a file");
  require(world.settings.pointer.empty() ||
              read_pointer(after) == run_folder / names::Pattern(Settings().name).format(job.step),
          "the pointer is not repaired");
}

std::string listing(const DiskState& disk) {
  std::string text;
  for (const auto& [path, bytes] : disk.contents()) text += cat("\n  ", path, ' ', bytes.size());
  return text;
}

}  // namespace stepkeep::test
