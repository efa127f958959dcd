#include "run/interval_exports.hpp"

#include "weights/export_source.hpp"
#include "weights/live_export.hpp"

namespace stepkeep {
namespace {

ExportJob export_of(const Entry& entry, const Settings& settings) {
  return {.dtype = settings.export_as, .manifest = entry.manifest};
}

}  // namespace

void IntervalExports::training_began(Items& items, const std::vector<CapturedItem>& live) {
  if (!settings_.export_every_steps) return;
  const Round round{"on_train_begin"};
  const auto has_weights = [](const CapturedItem& item) {
    return item.is_weights() || item.trainable_only;
  };
  if (!ranks_.any(round, [&] { return std::ranges::any_of(live, has_weights); })) {
    fail(ErrorCode::invalid_setting, "export_every_steps is set, but no saved item has weights. ",
         "Track them as `model`, and do not skip that");
  }
  if (settings_.trainable_only) {
    needs_frozen_weights_ = !ranks_.broadcast(
        round, [&] { return exports_only_adapters(items, live, settings_, environment_.disk); });
  }

  const Entry* last = nullptr;
  const auto lacks_export = [&] {
    last = newest_healthy(repository_.home().history());
    return last != nullptr && last->step() == last_step_ && last_step_ > 0 &&
           last_step_ % *settings_.export_every_steps == 0 &&
           !items_with_weights(last->manifest).empty() &&
           !(needs_frozen_weights_ &&
             !lacking(last->manifest, {items_with_weights(last->manifest)}).empty()) &&
           !read_entry(environment_.disk,
                       default_destination(export_of(*last, settings_), settings_.dir));
  };
  if (ranks_.broadcast(round, lacks_export)) begin(last);
}

void IntervalExports::committed(Step step, const Published& save) {
  if (!save.unhealthy.empty()) return;
  last_step_ = step;
  const auto& history = repository_.home().history();
  const auto entry = std::ranges::find(history, save.path, &Entry::path);
  begin(ranks_.is_main() && entry != history.end() ? &*entry : nullptr);
}

void IntervalExports::begin(const Entry* entry) {
  saves_.queue.drain(SaveQueue::Thread::exports);
  const auto source = entry != nullptr ? std::optional(*entry) : std::nullopt;
  if (source) repository_.protect(Repository::Use::exporting, source->manifest.id);
  saves_.queue.post(SaveQueue::Thread::exports, [this, source] {
    if (source) {
      reporter_.attempt(source->step(), source->path, [&] {
        auto job = export_of(*source, settings_);
        read_for_export(job, environment_.disk, *source, reporter_.inbox());
        export_weights(std::move(job), settings_, environment_, reporter_.inbox());
      });
      repository_.protect(Repository::Use::exporting, "");
    }
    saves_.uploads.begin();
  });
}

}  // namespace stepkeep
