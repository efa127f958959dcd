#include "weights/export.hpp"

#include "base/fail.hpp"
#include "base/reporter.hpp"
#include "cli/progress_bar.hpp"
#include "cli/target.hpp"
#include "format/names.hpp"
#include "store/checkpoint/checkpoint_files.hpp"
#include "weights/average.hpp"
#include "weights/export_source.hpp"

namespace stepkeep::cli {
namespace {

/// The run folder whose `exports/` takes the copy.
Path run_folder_of(const Entry& entry) {
  const auto parent = entry.path.parent_path();
  const bool nested = parent.filename() == names::set_aside || parent.filename() == names::exports;
  return nested ? parent.parent_path() : parent;
}

Path checked_destination(const std::string& typed) {
  if (typed.empty()) return {};
  auto destination = resolve(typed);
  const auto disk = Environment().disk;
  if (disk.traits(destination).has_folders &&
      disk.kind(destination.parent_path(), Links::follow) != FileKind::folder) {
    fail(ErrorCode::not_found, "cannot export to ", destination, ": ", destination.parent_path(),
         " is no folder; create it first");
  }
  return destination;
}

/// `change` gets the weights of `source` before they are written.
Report export_from(const Entry& source, const Arguments& arguments,
                   const std::function<void(ExportJob&)>& change) try {
  const auto settings = with_flags({.dir = run_folder_of(source)}, arguments);
  const auto destination = checked_destination(arguments.destination);

  boost::json::array warnings;
  bool written = false;
  std::optional<ProgressBar> bar;
  const Listener listener = [&](const Event& event) {
    bar.reset();  // Events come between the stages.
    written |= event.kind == Event::Kind::exported;
    if (event.kind != Event::Kind::warning) return;
    print_event(event);
    warnings.emplace_back(printable(event.message));
  };
  if (!arguments.module.empty()) require_item(source, ModulePath(arguments.module).item);
  ExportJob job{.module = arguments.module,
                .dtype = settings.export_as,
                .manifest = source.manifest,
                .destination = destination};
  job.begin_stage = [&](const std::string& stage, std::uint64_t bytes) {
    return bar.emplace(bytes, stage).listener();
  };
  read_for_export(job, Environment().disk, source, listener);
  change(job);
  const auto folder = export_weights(std::move(job), settings, {}, listener);

  const auto info = describe(find(folder, ""));
  Report report{.json = {{"step", source.step()},
                         {"path", to_json(info).at("path")},
                         {"bytes", info.bytes},
                         {"written", written},
                         {"warnings", warnings}}};
  report.page.line(written ? "exported" : "already exported", " step ", source.step(), " to ",
                   folder, " (", format_bytes(info.bytes), ")");
  return report;
} catch (const Error& error) {
  rule_out_a_race(Environment().disk, source, error);  // The model's files are copied by path.
  throw;
}

/// Oldest first.
History sources_to_average(const Arguments& arguments) {
  if (arguments.last == 0 && arguments.several.empty())
    fail(ErrorCode::invalid_use, "name the checkpoints to average, or give --last N");
  RunReader reader(arguments.path);
  const auto run = view_run(reader);
  if (arguments.last > 0) return last_with_weights(run.catalog().history, arguments.last);
  History sources;
  for (const auto& which : arguments.several) {
    auto entry = run.find(which.empty() ? "latest" : which).entry();
    if (contains(sources, entry)) fail(ErrorCode::invalid_use, entry.path, " is named twice");
    if (!entry.is_healthy())
      fail(ErrorCode::unhealthy, "cannot average ", entry.path, ": ", why_unfit(entry, {}));
    sources.push_back(std::move(entry));
  }
  std::ranges::sort(sources, is_older);
  return sources;
}

}  // namespace

Report export_copy(const Arguments& arguments) {
  return export_from(find(arguments.path, arguments.which), arguments, [](ExportJob&) {});
}

Report average(const Arguments& arguments) {
  const auto sources = sources_to_average(arguments);
  auto report = export_from(sources.back(), arguments,
                            [&](ExportJob& job) { average_weights(job, sources); });
  auto& steps = report.json.get_object()["steps"].emplace_array();
  for (const auto& source : sources) steps.emplace_back(source.step());
  report.page.line("it is the mean of the steps ", dump_json(steps));
  return report;
}

}  // namespace stepkeep::cli
