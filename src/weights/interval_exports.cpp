#include "weights/interval_exports.hpp"

#include "store/checkpoint/read_entry.hpp"
#include "weights/export_source.hpp"

namespace stepkeep {
namespace {

ExportJob job_of(const Entry& entry, const Settings& settings) {
  return {.dtype = settings.export_as, .manifest = entry.manifest};
}

bool can_be_exported(const Entry* entry) {
  return entry != nullptr && entry->is_healthy() && !items_with_weights(entry->manifest).empty();
}

}  // namespace

void IntervalExports::training_began(Step step, const History& history) noexcept {
  const auto* last = newest_healthy(history);
  last_step_ = last != nullptr ? std::min(last->step(), step) : step;
  if (!settings_.export_every_steps || !can_be_exported(last) || last->step() != last_step_ ||
      last_step_ == 0 || last_step_ % *settings_.export_every_steps != 0)
    return;
  bool is_there = false;
  best_effort([&] {
    const auto folder = default_destination(job_of(*last, settings_), settings_.dir);
    is_there = read_entry(environment_.disk, folder).has_value();
  });
  if (!is_there) make(*last);
}

void IntervalExports::committed(const History& history) noexcept {
  const auto* last = newest(history);
  if (!settings_.export_every_steps || !can_be_exported(last)) return;
  const auto interval = *settings_.export_every_steps;
  if (last->step() < last_step_) last_step_ = last->step() - 1;  // The run has gone back.
  if (last->step() / interval > std::exchange(last_step_, last->step()) / interval) make(*last);
}

void IntervalExports::make(const Entry& entry) noexcept {
  reporter_.attempt(entry.step(), entry.path, [&] {
    auto job = job_of(entry, settings_);
    read_for_export(job, environment_.disk, entry, reporter_.inbox());
    export_weights(std::move(job), settings_, environment_, reporter_.inbox());
  });
}

}  // namespace stepkeep
