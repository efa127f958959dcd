#include "run/flight.hpp"

#include <algorithm>

#include "fail.hpp"
#include "ranks/duties.hpp"
#include "ranks/same_folder.hpp"
#include "run/interrupt.hpp"
#include "settings/validate.hpp"

namespace stepkeep {

Flight::Flight(const Settings& settings, const Environment& environment, Team& team,
               Reporter& reporter, Keeper& keeper)
    : settings_(settings),
      environment_(environment),
      team_(team),
      reporter_(reporter),
      keeper_(keeper) {}

Flight::Clearance Flight::begin(const std::function<SaveJob()>& prepare) {
  const auto report = [&]() -> Team::Report {
    job_ = prepare();
    const auto& manifest = job_.manifest;
    Team::Report own{.facts =
                         job_.is_unfinished ? Json() : encode_holdings(job_.items, team_.seat())};
    if (team_.is_alone()) return own;
    own.terms = {{"step", manifest.step},         {"folder", manifest.folder},
                 {"partial", manifest.partial},   {"settings", shared_settings(settings_)},
                 {"contract", manifest.contract}, {"items", item_terms(job_.items)}};
    return own;
  };
  orders_ =
      team_.meet("a save", report, [&](const auto& holdings) { return give_orders(holdings); });
  if (orders_.is_null()) return Clearance::unfinished;
  const auto* stands_in = orders_.as_object().if_contains("stands in");
  if (stands_in == nullptr) return Clearance::go;
  return stands_in->as_bool() ? Clearance::stood_in_for : Clearance::name_taken;
}

Team::Answers Flight::give_orders(const std::vector<Json>& holdings) {
  if (std::ranges::any_of(holdings, &Json::is_null)) return Team::to_all();
  began_ = environment_.now();
  const auto& [entry, landing, staged] = admission_.emplace(keeper_.admit(job_.manifest));
  if (landing == Landing::skip) {
    const bool stands_in = entry.step() == step() && !entry.manifest.partial;
    return Team::to_all(boost::json::object{{"stands in", stands_in}});
  }
  if (forgets_positions(holdings, job_.items)) {
    reporter_.post({Event::Kind::warning, step(), entry.path,
                    "the ranks have several positions, but all weights are saved as replicated; "
                    "track those that differ per position"});
  }
  auto orders = assign_duties(holdings);
  for (auto& each : orders) {
    each = {{"staged", staged.filename().native()},
            {"lanes", lanes_of(settings_)},
            {"has writers", !job_.writers.empty()},
            {"duties", each}};
  }
  return orders;
}

void Flight::take_off(StagingBuffer& buffer) try {
  // What the caller has lent goes back on the caller's thread, also if this fails.
  auto items = std::exchange(job_.items, {});
  const auto writers = std::exchange(job_.writers, {});
  staged_ = settings_.dir / std::string_view(orders_.at("staged").as_string());
  if (!team_.is_main()) {
    began_ = environment_.now();
    require_visible(environment_.disk, staged_);
  }
  const auto& duties = orders_.at("duties");
  for (const auto& [write, sharing] : writers) {
    if (is_first(sharing, team_.seat(), duties)) write(staged_);
  }
  take_duties(items, duties);
  const auto lanes = orders_.at("lanes").to_number<std::size_t>();
  writer_ = std::make_unique<CheckpointWriter>(
      plan_for(std::move(items), settings_, lanes, team_.seat()), settings_, buffer);
} catch (...) {
  if (team_.is_alone()) throw;
  // This rank keeps in step, and all fail at the commit.
  failure_ = std::current_exception();
}

/// A writer that met another rank's files could change them after they were hashed.
void Flight::let_writers_finish() {
  if (!orders_.at("has writers").as_bool()) return;
  const auto call = cat("the writers of step ", step());
  team_.meet(
      {Line::background, call, [] {}}, [] { return Team::Report{}; },
      [](const auto&) { return Team::to_all(); });
}

/// This rank's trainer may be stuck in a collective call until another rank's `wait` returns. The
/// overlap must then be checked without it.
void Flight::await_trainer() {
  const auto idle_from = environment_.now();
  while (!pipeline()->await_check(Interrupt::interval)) {
    if (!team_.is_alone() && team_.session().is_awaited(step())) pipeline()->check_overlap();
  }
  if (overlaps()) idle_seconds_ = environment_.now() - idle_from;
}

Event Flight::commit() try {
  let_writers_finish();
  std::vector<Contribution> contributions;
  const auto report = [&] {
    if (failure_) std::rethrow_exception(failure_);
    const auto& own = contributions.emplace_back(writer_->write(environment_.disk, staged_));
    await_trainer();
    if (team_.is_main()) return Team::Report{};
    // Where hosts cache a shared folder, each must flush its own entries.
    environment_.disk.sync_folder(staged_);
    return Team::Report{.facts = encode_contribution(own)};
  };
  const auto publish = [&](const std::vector<Json>& written) {
    std::ranges::transform(written.begin() + 1, written.end(), std::back_inserter(contributions),
                           parse_contribution);
    const auto manifest = keeper_.publish(admission_.value(), std::move(contributions));
    is_published_ = true;
    reporter_.attempt(step(), settings_.dir, [&] { keeper_.update_pointer(); });
    return Team::to_all(Json{manifest.bytes(), manifest.unhealthy});
  };
  const auto call = cat("the commit of step ", step());
  const auto result = team_.meet({Line::background, call, [] {}}, report, publish);
  if (const std::string_view unhealthy = result.at(1).as_string(); !unhealthy.empty()) {
    reporter_.post({Event::Kind::warning, step(), destination(),
                    cat("marked unhealthy: there is ", unhealthy)});
  }
  return {.kind = Event::Kind::committed,
          .step = step(),
          .path = destination(),
          .bytes = result.at(0).to_number<std::uint64_t>(),
          .seconds = seconds()};
} catch (...) {
  if (writer_)
    pipeline()->abort(std::current_exception());  // The snapshot may be waiting for room.
  abandon();
  throw;
}

void Flight::tidy() {
  if (admission_) keeper_.tidy_after(*admission_, job_.prune);
}

void Flight::abandon() noexcept {
  if (admission_ && !is_published_) keeper_.abandon(*admission_);
}

}  // namespace stepkeep
