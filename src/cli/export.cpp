#include "run/export.hpp"

#include "cli/target.hpp"
#include "fail.hpp"
#include "format/names.hpp"
#include "run/reporter.hpp"
#include "transfer/checkpoint_reader.hpp"
#include "transfer/parallel.hpp"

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

/// The verified items that `module` means. The checkpoint's other items may be damaged.
std::vector<CapturedItem> read_items(const Entry& entry, const std::string& module,
                                     const Listener& report) {
  const auto wanted = ModulePath(module).item;
  if (!module.empty()) require_item(entry, wanted);
  std::vector<CapturedItem> items;
  for (const auto& [name, record] : entry.manifest.items) {
    if (module.empty() ? !record.weights : name != wanted) continue;
    auto state = CheckpointReader(Disk(), entry).verified_item(name, thread_count());
    // Files record no roles. This one marks the item as weights in the export too.
    for (auto& tensor : state.tensors) tensor.role = record.weights ? Role::parameter : Role::other;
    items.push_back(
        {.name = name, .state = std::move(state), .trainable_only = record.trainable_only});
    if (!record.trainable_only) continue;
    report({.step = entry.step(),
            .path = entry.path,
            .message = cat(quote(name), " was saved without its frozen parameters")});
  }
  return items;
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
  const auto folder = export_weights({.items = read_items(source, arguments.module, listener),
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
