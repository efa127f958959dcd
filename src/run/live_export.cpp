// `Checkpointer::export_weights`: an export of the live state.

#include "format/names.hpp"
#include "run/export.hpp"
#include "run/step_saver.hpp"

namespace stepkeep {

Path StepSaver::export_weights(const ExportOptions& options) {
  const auto step = run_.state.step();
  auto settings = run_.settings;
  ExportJob job{.module = options.module,
                .dtype = options.dtype.value_or(settings.export_as),
                .manifest = describe_state(step)};
  engine_.wait();
  const bool is_spread = run_.ranks.any({"export_weights"}, [&] {
    run_.state.require_savable(step, run_.items);
    job.items = run_.items.capture({}, run_.ranks.rank_info());
    const ModulePath module(options.module);
    std::erase_if(job.items, [&](const CapturedItem& item) {
      return module.item.empty() ? !item.is_weights() : item.name != module.item;
    });
    return !std::ranges::all_of(job.items, &CapturedItem::is_common);
  });
  // No rank gathers what the others hold. It is read back from this step's checkpoint.
  if (is_spread && !secure_step(Occasion::plain)) engine_.throw_unresolved();

  const auto name = run_.ranks.broadcast({"export_weights", {{"step", step}}}, [&] {
    const auto report = run_.reporter.inbox();
    std::optional<WrittenFiles> written;
    if (is_spread) {
      read_for_export(job, run_.disk, engine_.view_home().find(cat(step)).entry(), report);
      settings.on_nan = OnNan::ignore;  // Files record no roles to judge by.
    } else if (const auto writers = run_.items.writers(run_.scope()); !writers.empty()) {
      // What the writers give now may be newer than any checkpoint.
      written.emplace(run_.disk, engine_.repository().home().is_mounted()
                                     ? settings.dir / names::exports
                                     : std::filesystem::temp_directory_path());
      for (const auto& [write, sharing] : writers) {
        if (sharing == Sharing::replicated) write(written->folder());
      }
      add_model_files(job, run_.disk, written->folder());
    }
    engine_.history().label(job.manifest);
    return stepkeep::export_weights(std::move(job), settings, run_.environment, report)
        .filename()
        .string();
  });
  engine_.update_mirror();
  return settings.dir / names::exports / name;
}

}  // namespace stepkeep
