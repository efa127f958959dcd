#include "run/saver.hpp"

#include <algorithm>

#include "fail.hpp"
#include "ranks/duties.hpp"
#include "ranks/same_folder.hpp"
#include "settings/validate.hpp"

namespace stepkeep {

/// A save between its first meeting and its commit.
struct Saver::Flight {
  Step step = -1;
  Path staged;
  Path destination;
  bool prune = true;
  bool is_published = false;  ///< It stays so, even if the other ranks cannot be told.
  double began = 0;
  std::optional<Keeper::Admission> admission;  ///< On the main rank.
  std::unique_ptr<CheckpointWriter> writer;
  std::exception_ptr failure;  ///< Why there is no writer.
};

Saver::Saver(const Settings& settings, const Environment& environment, Team& team,
             Reporter& reporter, const Interrupt& interrupt)
    : settings_(settings),
      environment_(environment),
      team_(team),
      reporter_(reporter),
      interrupt_(interrupt),
      keeper_(settings, environment, reporter, team) {}

/// Runs part of a background job, and reports its failure.
template <class Work>
bool Saver::attempt(Step step, const Path& path, const Work& work) noexcept {
  try {
    work();
    return true;
  } catch (...) {
    reporter_.post_failed(step, path);
    reporter_.keep_failure();
    return false;
  }
}

Keeper& Saver::keeper() {
  wait();
  owner_.emplace();
  return keeper_;
}

StagingBuffer& Saver::buffer() {
  wait();
  return buffer_ ? *buffer_ : buffer_.emplace();
}

void Saver::warm_up(std::vector<CapturedItem> items) {
  const auto plan = plan_for(std::move(items), settings_, lanes_of(settings_), team_.seat());
  const auto need = staging_need(plan.files, settings_);
  auto& memory = buffer();
  warming_ = {};
  background_.post([&memory, need, stop = warming_.get_token()] {
    best_effort([&] {  // The save will try again, and report.
      memory.warm(need.bytes, stop);
      if (need.device) memory.pin(*need.device);
    });
  });
}

void Saver::end_overlap() {
  if (overlapping_) std::exchange(overlapping_, nullptr)->writer->pipeline().end_overlap();
}

void Saver::end_overlap_if_copied() {
  if (overlapping_ && overlapping_->writer->pipeline().has_copied()) end_overlap();
}

void Saver::spoil_overlap() {
  if (!overlapping_) return;
  overlapping_->writer->pipeline().abort(std::make_exception_ptr(
      Error(ErrorCode::invalid_use,
            cat("step ", overlapping_->step, " was not saved: mode=overlap needs ",
                "on_before_optimizer_step before every update, and the next one came without"))));
  end_overlap();
}

void Saver::wait() {
  warming_.request_stop();
  end_overlap();
  while (!background_.is_idle(Interrupt::interval)) interrupt_.check();
  background_.drain();
}

void Saver::update_mirror() {
  if (settings_.mirror.empty()) return;
  owner_.emplace();
  background_.post([this] { attempt(-1, settings_.dir, [&] { keeper_.mirror()->catch_up(); }); });
}

void Saver::wait_for_mirror() {
  auto* mirror = keeper().mirror();
  if (mirror == nullptr) return;
  mirror->finish(interrupt_.check);
  if (!unresolved_) attempt(-1, settings_.dir, [&] { keeper_.prune_spared(); });
}

void Saver::start_over() {
  wait();
  held_step_ = highest_step_ = -1;
}

void Saver::hold(Step step) {
  held_step_ = step;
  highest_step_ = std::max(highest_step_, step);
}

void Saver::release() {
  warming_.request_stop();
  end_overlap();
  background_.drain();
  keeper_.close();
  buffer_.reset();
  owner_.reset();
}

void Saver::throw_unresolved() {
  if (!unresolved_) return;
  reporter_.take_failure();  // The caller would hear of it twice, or of an older one next.
  std::rethrow_exception(std::exchange(unresolved_, nullptr));
}

Path Saver::save(const std::function<SaveJob()>& prepare) {
  wait();
  const auto flight = std::make_shared<Flight>();
  SaveJob job;
  const auto orders = begin(*flight, job, prepare);
  const auto step = flight->step = job.manifest.step;
  auto destination = flight->destination = settings_.dir / job.manifest.folder;
  if (const auto* stands_in = orders.as_object().if_contains("stands in")) {
    if (stands_in->as_bool()) hold(step);
    reporter_.post({Event::Kind::skipped, step, destination, "it exists, and on_existing=skip"});
    return destination;
  }

  reporter_.post({.kind = Event::Kind::started, .step = step, .path = destination});
  const Step held_before = held_step_;
  const bool overlaps = job.overlap;
  try {
    if (!job.manifest.partial) hold(step);
    take_off(*flight, std::move(job), orders);
    background_.post([this, flight, held_before] {
      if (!finish(*flight)) held_step_ = held_before;
    });
  } catch (...) {
    held_step_ = held_before;
    if (flight->admission) keeper_.abandon(*flight->admission);
    throw;
  }
  if (flight->writer && overlaps) {
    flight->writer->pipeline().begin_overlap();
    overlapping_ = flight;
  } else if (flight->writer) {
    flight->writer->pipeline().snapshot();
  }
  if (settings_.mode == Mode::sync) wait();
  return destination;
}

Json Saver::begin(Flight& flight, SaveJob& job, const std::function<SaveJob()>& prepare) {
  const auto report = [&]() -> Team::Report {
    job = prepare();
    const auto& manifest = job.manifest;
    Team::Report own{.facts = encode_holdings(job.items, team_.seat())};
    if (team_.is_alone()) return own;
    own.terms = {{"step", manifest.step},         {"folder", manifest.folder},
                 {"partial", manifest.partial},   {"settings", shared_settings(settings_)},
                 {"contract", manifest.contract}, {"items", item_terms(job.items)}};
    return own;
  };
  return team_.meet("a save", report, [&](const std::vector<Json>& holdings) {
    flight.began = environment_.now();
    const auto& [entry, landing, staged] = flight.admission.emplace(keeper().admit(job.manifest));
    if (landing == Landing::skip) {
      const bool stands_in = entry.step() == job.manifest.step && !entry.manifest.partial;
      return Team::to_all(boost::json::object{{"stands in", stands_in}});
    }
    if (forgets_positions(holdings, job.items)) {
      reporter_.post({Event::Kind::warning, job.manifest.step, entry.path,
                      "the ranks have several positions, but all weights are saved as replicated; "
                      "track those that differ per position"});
    }
    auto orders = assign_duties(holdings);
    for (auto& each : orders) {
      each = {
          {"staged", staged.filename().native()}, {"lanes", lanes_of(settings_)}, {"duties", each}};
    }
    return orders;
  });
}

void Saver::take_off(Flight& flight, SaveJob job, const Json& orders) try {
  flight.staged = settings_.dir / std::string_view(orders.at("staged").as_string());
  flight.prune = job.prune;
  if (!team_.is_main()) {
    flight.began = environment_.now();
    require_visible(environment_.disk, flight.staged);
  }
  const auto& duties = orders.at("duties");
  for (const auto& [write, sharing] : job.writers) {
    if (is_first(sharing, team_.seat(), duties)) write(flight.staged);
  }
  take_duties(job.items, duties);
  const auto lanes = orders.at("lanes").to_number<std::size_t>();
  flight.writer = std::make_unique<CheckpointWriter>(
      plan_for(std::move(job.items), settings_, lanes, team_.seat()), settings_, buffer());
} catch (...) {
  if (team_.is_alone()) throw;
  // This rank keeps in step, and all fail at the commit.
  flight.failure = std::current_exception();
}

bool Saver::finish(Flight& flight) noexcept {
  const bool committed = attempt(flight.step, flight.destination, [&] {
    try {
      reporter_.post(commit(flight));
      unresolved_ = nullptr;
    } catch (...) {
      unresolved_ = std::current_exception();
      throw;
    }
  });
  if (!committed) return false;
  if (flight.admission) {
    attempt(flight.step, settings_.dir,
            [&] { keeper_.tidy_after(*flight.admission, flight.prune); });
  }
  attempt(flight.step, settings_.dir, [&] {
    if (auto* mirror = keeper_.mirror()) mirror->catch_up();
  });
  slowest_seconds_ = std::max<double>(slowest_seconds_, environment_.now() - flight.began);
  return true;
}

Event Saver::commit(Flight& flight) try {
  std::vector<Contribution> contributions;
  const auto report = [&] {
    if (flight.failure) std::rethrow_exception(flight.failure);
    const auto& own =
        contributions.emplace_back(flight.writer->write(environment_.disk, flight.staged));
    if (team_.is_main()) return Team::Report{};
    // Where hosts cache a shared folder, each must flush its own entries.
    environment_.disk.sync_folder(flight.staged);
    return Team::Report{.facts = encode_contribution(own)};
  };
  const auto publish = [&](const std::vector<Json>& written) {
    std::ranges::transform(written.begin() + 1, written.end(), std::back_inserter(contributions),
                           parse_contribution);
    const auto manifest = keeper_.publish(flight.admission.value(), std::move(contributions));
    flight.is_published = true;
    attempt(flight.step, settings_.dir, [&] { keeper_.update_pointer(); });
    return Team::to_all(Json{manifest.bytes(), manifest.unhealthy});
  };
  const auto call = cat("the commit of step ", flight.step);
  const auto result = team_.meet({Line::background, call, [] {}}, report, publish);
  if (const std::string_view unhealthy = result.at(1).as_string(); !unhealthy.empty()) {
    reporter_.post({Event::Kind::warning, flight.step, flight.destination,
                    cat("marked unhealthy: there is ", unhealthy)});
  }
  return {.kind = Event::Kind::committed,
          .step = flight.step,
          .path = flight.destination,
          .bytes = result.at(0).to_number<std::uint64_t>(),
          .seconds = environment_.now() - flight.began};
} catch (...) {
  if (flight.admission && !flight.is_published) keeper_.abandon(*flight.admission);
  throw;
}

void Saver::add_metrics(Step step, Metrics metrics) {
  if (!keeper_.is_open()) keeper().folder();
  background_.post([this, step, metrics = std::move(metrics)] {
    attempt(step, settings_.dir, [&] { keeper_.add_metrics(step, metrics, !unresolved_); });
  });
}

bool Saver::would_rank(const Metrics& metrics) {
  // Most metrics fail the first test, and then training need not wait for a save in flight.
  return keeper_.may_rank(metrics) && keeper().would_rank(metrics);
}

}  // namespace stepkeep
