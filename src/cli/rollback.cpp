#include "cli/progress_bar.hpp"
#include "cli/target.hpp"
#include "run/reporter.hpp"

namespace stepkeep::cli {

Report rollback(const Arguments& arguments) {
  RunToChange run(arguments.path, Event::Kind::set_aside);
  auto& [settings, interrupt, repository] = run;
  const auto before = run.lock();
  const auto target = before.find(arguments.which).entry();
  open_verified(target);

  HistoryWriter(repository, settings, print_event).roll_back({.entry = target});
  if (const auto* last = newest(before.catalog().history))
    repository.update_pointer(last->manifest.pointer);
  repository.update_pointer(target.manifest.pointer);  // The setting may have changed since.
  if (target.manifest.partial) {
    print_event({.step = target.step(),
                 .path = target.path,
                 .message = "it lacks state that the run needs, so a resume may pass over it"});
  }

  boost::json::array moved;
  std::vector<Row> rows{{"SET ASIDE AS", "STEP"}};
  const std::span set_aside(repository.home().contents().set_aside);
  for (const auto& entry : set_aside.subspan(before.catalog().set_aside.size())) {
    auto info = describe(entry);
    info.set_aside = true;
    moved.push_back(to_json(info));
    rows.push_back({entry.path.lexically_relative(settings.dir), format_step(entry.step())});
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
