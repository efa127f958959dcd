#include "cli/target.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/reporter.hpp"
#include "settings/validate.hpp"

namespace stepkeep::cli {

Path resolve(const std::string& path) { return RunReader(path).path(); }

Settings with_flags(Settings base, const Arguments& arguments) {
  boost::json::object changes;
  for (const auto& [key, value] : arguments.settings) changes[key] = value;
  return validated(overridden(std::move(base), changes));
}

RunView view_run(RunReader& reader) {
  const auto& dir = reader.path();
  reader.tier().refresh();
  const auto kind = reader.disk().kind(dir, Links::follow);
  if (kind == FileKind::absent) fail(ErrorCode::not_found, dir, " does not exist");
  if (kind != FileKind::folder || read_entry(reader.disk(), dir)) {
    fail(ErrorCode::invalid_use, dir, " is a ", kind == FileKind::folder ? "checkpoint" : "file",
         "; name the run folder, which holds the checkpoints");
  }
  return RunView::read(reader.tier());
}

Lookup find(RunReader& reader, const std::string& which) {
  if (!which.empty()) return view_run(reader).find(which);
  return RunView::find_in(reader.tier());
}

Entry find(const std::string& path, const std::string& which) {
  RunReader reader(path);
  return find(reader, which).entry();
}

RunToChange::RunToChange(const std::string& path, Event::Kind own_kind)
    : settings{.dir = resolve(path)},
      repository(
          settings, {},
          [own_kind](const Event& event) {
            if (event.kind != own_kind && event.kind != Event::Kind::shed) print_event(event);
          },
          interrupt) {
  RunReader reader(path);
  if (view_run(reader).catalog().is_empty())
    fail(ErrorCode::not_found, settings.dir, " holds no stepkeep checkpoint");
}

std::map<std::string, State> read_parts(CheckpointReader& reader, const std::string& item) {
  const auto& record = reader.entry().manifest.items.at(item);
  const auto owners = record.owners();
  const auto* kind = record.sharing == Sharing::per_rank ? "[rank " : "[position ";
  std::map<std::string, State> parts;
  for (const auto owner : owners) {
    parts.emplace(owners.size() == 1 ? item : cat(item, kind, owner, ']'),
                  reader.item(item, owner));
  }
  return parts;
}

std::map<std::string, State> read_parts_and_variants(CheckpointReader& reader,
                                                     const std::string& item) {
  auto parts = read_parts(reader, item);
  for (const auto& variant : reader.entry().manifest.items.at(item).variants) {
    reader.apply_variant(parts[cat(item, "[rank ", variant.rank, ']')], item, variant.owner,
                         variant.rank);
  }
  return parts;
}

}  // namespace stepkeep::cli
