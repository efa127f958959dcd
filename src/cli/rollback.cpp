#include "cli/progress_bar.hpp"
#include "cli/target.hpp"
#include "run/lineage.hpp"
#include "run/reporter.hpp"

namespace stepkeep::cli {

Report rollback(const Arguments& arguments) {
  const auto dir = resolve(arguments.path);
  read_used_run(dir);
  RunWriter run(Disk(), dir, CommitMode::automatic, RunWriter::Purpose::tidy,
                [](const Event& event) {
                  if (event.kind != Event::Kind::set_aside) print_event(event);
                });
  const auto target = without_fallback(
      look_up(Disk(), dir, run.catalog(), arguments.which, recorded_retention(run.history())));
  open_verified(target);

  const auto* last = newest(run.history());
  const auto pointer = (last != nullptr ? *last : target).manifest.pointer;
  const auto set_aside_before = run.catalog().set_aside.size();
  roll_back(run, target, {});
  run.update_pointer(pointer);
  run.update_pointer(target.manifest.pointer);  // The setting may have changed since.
  if (target.manifest.partial) {
    print_event({.step = target.step(),
                 .path = target.path,
                 .message = "it lacks state that the run needs, so a resume may pass over it"});
  }

  boost::json::array moved;
  std::vector<Row> rows{{"SET ASIDE AS", "STEP"}};
  for (const auto& entry : std::span(run.catalog().set_aside).subspan(set_aside_before)) {
    auto info = describe(entry);
    info.set_aside = true;
    moved.push_back(to_json(info));
    rows.push_back({entry.path.lexically_relative(dir), format_step(entry.step())});
  }
  Report report{.json = {{"step", target.step()},
                         {"path", to_json(describe(target)).at("path")},
                         {"set_aside", moved}}};
  report.page.table("<>", std::move(rows));
  report.page.paragraph();
  report.page.line("the run now ends at step ", target.step(), " (", target.name, "); set aside ",
                   count_of(moved.size(), "checkpoint"));
  return report;
}

}  // namespace stepkeep::cli
