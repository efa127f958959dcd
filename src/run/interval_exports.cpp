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
  require_exportable(live);
  if (settings_.trainable_only) {
    needs_frozen_weights_ = !ranks_.broadcast(
        round, [&] { return exports_only_adapters(items, live, settings_, environment_.disk); });
  }

  const Entry* source = nullptr;
  if (ranks_.broadcast(round, [&] { return (source = find_unexported()) != nullptr; }))
    begin(source);
}

void IntervalExports::require_exportable(const std::vector<CapturedItem>& live) {
  using Owners = std::map<std::string, std::int64_t>;
  const auto report = [&] {
    Owners owners;
    for (const auto& item : live) {
      if (item.is_weights() || item.trainable_only)
        owners[item.name] = owner_of(item.sharing, ranks_.rank_info());
    }
    return owners;
  };
  ranks_.gather({"on_train_begin"}, report, [&](const std::vector<Owners>& of_ranks) {
    Owners all;
    for (const auto& owners : of_ranks) {
      for (const auto& [name, owner] : owners) {
        if (all.try_emplace(name, owner).first->second != owner)
          refuse_several_owners(name, std::ranges::find(live, name, &CapturedItem::name)->sharing);
      }
    }
    if (!all.empty()) return;
    fail(ErrorCode::invalid_setting, "export_every_steps is set, but no saved item has weights. ",
         "Track them as `model`, and do not skip that");
  });
}

const Entry* IntervalExports::find_unexported() const {
  const auto multiple = last_step_ - last_step_ % settings_.export_every_steps.value_or(1);
  if (multiple == 0) return nullptr;
  for (const auto& made : read_exports(environment_.disk, settings_.dir, {})) {
    if (made.step() >= multiple && made.step() <= last_step_) return nullptr;
  }
  const Entry* first = nullptr;
  for (const auto& entry : repository_.home().history()) {
    if (entry.step() < multiple || entry.step() > last_step_) continue;
    const Needs weights{items_with_weights(entry.manifest), !needs_frozen_weights_};
    if (first == nullptr && entry.is_healthy() && !weights.items.empty() &&
        lacking(entry.manifest, weights).empty())
      first = &entry;
  }
  return first;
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
