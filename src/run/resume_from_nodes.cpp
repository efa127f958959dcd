// The Restorer's part that resumes from the fast tier.

#include "format/keywords.hpp"
#include "run/restorer.hpp"

namespace stepkeep {
namespace {

/// A node's failing disk is a reason to fall back, as damage is. That of the home is not.
template <class Work>
auto on_nodes(const Work& work) try {
  return work();
} catch (const Error& error) {
  if (error.code() != ErrorCode::io) throw;
  fail(ErrorCode::file_list_mismatch, error.what());
}

}  // namespace

std::optional<Start> Restorer::resume_from_nodes(const Settle& settle) {
  const auto keyword = keyword_of(run_.settings.resume);
  if (run_.settings.local_dir.empty() ||
      (keyword != Keyword::automatic && keyword != Keyword::latest))
    return std::nullopt;
  std::optional<LocalSeries> series;
  run_.ranks.broadcast({"on_train_begin"}, [&] { series = engine_.history().local_series(); });
  const auto saves = engine_.local_tier().list(series);
  if (series && saves.empty()) {
    run_.reporter.post({.kind = Event::Kind::fell_back,
                        .path = run_.settings.local_dir,
                        .message = "no node has a local save of the job before this one"});
  }
  for (const auto& name : saves) {
    const auto step = NodeFolder::step_of(name);
    if (auto start = resume_from_home_at(series.value_or(LocalSeries{}), step, settle))
      return start;
    try {
      return load_local_save(name, settle);
    } catch (const Error& error) {
      if (!is_damage(error.code()) || run_.state.is_half_restored()) throw;
      if (run_.ranks.is_main()) {
        run_.reporter.post({Event::Kind::fell_back, step,
                            engine_.local_tier().folder().path() / name, error.what()});
      }
    }
  }
  return std::nullopt;
}

std::optional<Start> Restorer::resume_from_home_at(const LocalSeries& series, Step step,
                                                   const Settle& settle) try {
  Lookup lookup;
  const auto find = [&] {
    const auto view = engine_.repository().view();
    if (view.catalog().history.empty()) return false;
    lookup = view.find("latest");
    const Entry local{.manifest = {.generation = series.generation, .step = step}};
    std::erase_if(lookup.candidates,
                  [&](const Entry& each) { return each.problem || is_ahead(local, each); });
    return !lookup.candidates.empty();
  };
  if (!run_.ranks.broadcast({"on_train_begin"}, find)) return std::nullopt;
  return load(lookup, run_.scope(), settle);
} catch (const Error& error) {
  if (error.code() != ErrorCode::none_usable) throw;
  return std::nullopt;
}

Start Restorer::load_local_save(const std::string& name, const Settle& settle) {
  auto& tier = engine_.local_tier();
  const Lookup lookup{.candidates = {on_nodes([&] { return tier.open(name); })}, .is_local = true};
  missed_files_.clear();
  Start start;
  // Which of the other ranks' parts a rank needs shows only when its items are checked.
  for (bool is_loaded = false; !is_loaded;) {
    const auto missed_before = missed_files_.size();
    on_nodes([&] { tier.fetch(lookup.candidates[0], missed_files_); });
    try {
      start = load(lookup, run_.scope(), settle);
      is_loaded = true;
    } catch (const Error& error) {
      const auto has_missed_more = [&] { return missed_files_.size() > missed_before; };
      if (!is_damage(error.code()) || run_.state.is_half_restored() ||
          !run_.ranks.any({"the fetching of a local save"}, has_missed_more))
        throw;
    }
  }
  resumed_local_save_ = name;

  // A save to the home that was due may have been lost with the job. If it is by the clock,
  // failures must not put it off for ever.
  const auto home_step = run_.ranks.broadcast({"on_train_begin"}, [&] {
    const auto* last = newest_healthy(engine_.repository().home().history());
    return last != nullptr ? std::min(last->step(), start.step) : 0;
  });
  run_.state.schedule.step_reached(home_step, start.step);
  if (timer_seconds(run_.settings)) run_.state.timed_schedule().request();
  return start;
}

}  // namespace stepkeep
