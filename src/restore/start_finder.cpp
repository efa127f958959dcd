#include "restore/start_finder.hpp"

#include "format/keywords.hpp"

namespace stepkeep {

std::optional<CheckedRestore> StartFinder::find(const LocalTier* tier,
                                                const RestoreRequest& request) {
  const auto keyword = keyword_of(settings_.resume);
  if (tier != nullptr && (keyword == Keyword::automatic || keyword == Keyword::latest)) {
    if (auto found = find_on_nodes(*tier, request)) return found;
  }
  std::optional<Lookup> lookup;
  if (!ranks_.broadcast({"on_train_begin"}, [&] { return (lookup = look_up()).has_value(); }))
    return std::nullopt;
  return restorer_.check(restorer_.verify(lookup.value_or(Lookup{}), request), request);
}

std::optional<Lookup> StartFinder::look_up() {
  const auto view = repository_.lock_and_view();
  const auto keyword = keyword_of(settings_.resume);
  const bool is_empty = view.catalog().is_empty();
  const bool may_be_fresh = keyword == Keyword::automatic || keyword == Keyword::best;
  if (keyword != Keyword::never && !(may_be_fresh && is_empty)) return view.find(settings_.resume);
  if (is_empty && !settings_.init_from.empty())
    return RunView::find_at(environment_, settings_.init_from);
  return std::nullopt;
}

std::optional<CheckedRestore> StartFinder::find_on_nodes(const LocalTier& tier,
                                                         const RestoreRequest& request) {
  std::optional<LocalSeries> series;
  ranks_.broadcast({"on_train_begin"}, [&] { series = history_.local_series(); });
  const auto saves = tier.list(series);
  if (series && saves.empty()) {
    reporter_.post({.kind = Event::Kind::fell_back,
                    .path = settings_.local_dir,
                    .message = "no node has a local save of the job before this one"});
  }
  for (const auto& name : saves) {
    const auto step = NodeFolder::step_of(name);
    if (auto saved = find_in_home(series.value_or(LocalSeries{}), step, request))
      return restorer_.check(std::move(*saved), request);
    try {
      return restorer_.check(restorer_.verify(tier, name, request), request);
    } catch (const Error& error) {
      if (!is_damage(error.code())) throw;
      if (ranks_.is_main())
        reporter_.post({Event::Kind::fell_back, step, tier.folder().path() / name, error.what()});
    }
  }
  return std::nullopt;
}

std::optional<VerifiedCheckpoint> StartFinder::find_in_home(const LocalSeries& series, Step step,
                                                            const RestoreRequest& request) try {
  Lookup lookup;
  const auto find = [&] {
    const auto view = repository_.view();
    if (view.catalog().history.empty()) return false;
    lookup = view.find("latest");
    const Entry local{.manifest = {.generation = series.generation, .step = step}};
    std::erase_if(lookup.candidates,
                  [&](const Entry& each) { return each.problem || is_ahead(local, each); });
    return !lookup.candidates.empty();
  };
  if (!ranks_.broadcast({"on_train_begin"}, find)) return std::nullopt;
  return restorer_.verify(lookup, request);
} catch (const Error& error) {
  if (error.code() != ErrorCode::none_usable) throw;
  return std::nullopt;
}

}  // namespace stepkeep
