#include "run/export.hpp"

#include "cli/target.hpp"
#include "fail.hpp"
#include "format/names.hpp"
#include "run/reporter.hpp"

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
  if (Disk().kind(destination.parent_path(), Links::follow) != FileKind::folder) {
    fail(ErrorCode::not_found, "cannot export to ", destination, ": ", destination.parent_path(),
         " is no folder; create it first");
  }
  return destination;
}

}  // namespace

Report export_copy(const Arguments& arguments) {
  const auto source = without_fallback(find(arguments.path, arguments.which));
  // Without roles, a mask's infinities would make the copy of a healthy checkpoint unhealthy.
  const auto settings = with_flags(
      {.dir = run_folder_of(source), .on_nan = source.is_healthy() ? OnNan::ignore : OnNan::flag},
      arguments);
  const auto destination = checked_destination(arguments.destination);

  boost::json::array warnings;
  bool written = false;
  const Listener listener = [&](const Event& event) {
    written |= event.kind == Event::Kind::exported;
    if (event.kind != Event::Kind::warning) return;
    print_event(event);
    warnings.emplace_back(printable(event.message));
  };
  if (!arguments.module.empty()) require_item(source, ModulePath(arguments.module).item);
  const auto folder =
      export_weights({.items = read_weight_items(Disk(), source, arguments.module, listener),
                      .module = arguments.module,
                      .dtype = settings.export_as,
                      .manifest = source.manifest,
                      .destination = destination},
                     settings, {}, listener);

  const auto info = describe(without_fallback(look_up_path(Disk(), folder)));
  Report report{.json = {{"step", source.step()},
                         {"path", to_json(info).at("path")},
                         {"bytes", info.bytes},
                         {"written", written},
                         {"warnings", warnings}}};
  report.page.line(written ? "exported" : "already exported", " step ", source.step(), " to ",
                   folder, " (", format_bytes(info.bytes), ")");
  return report;
}

}  // namespace stepkeep::cli
