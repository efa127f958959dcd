#include "run/saver.hpp"

#include <algorithm>

#include "fail.hpp"
#include "settings/validate.hpp"

namespace stepkeep {

Saver::Saver(const Settings& settings, const Environment& environment, Team& team,
             Reporter& reporter, const Interrupt& interrupt)
    : settings_(settings),
      environment_(environment),
      team_(team),
      reporter_(reporter),
      interrupt_(interrupt),
      keeper_(settings, environment, reporter, team) {}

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
  if (overlapping_) std::exchange(overlapping_, nullptr)->pipeline()->end_overlap();
}

void Saver::end_overlap_if_copied() {
  if (overlapping_ && overlapping_->pipeline()->has_copied()) end_overlap();
}

void Saver::spoil_overlap() {
  if (!overlapping_) return;
  overlapping_->pipeline()->abort(std::make_exception_ptr(
      Error(ErrorCode::invalid_use,
            cat("step ", overlapping_->step(), " was not saved: mode=overlap needs ",
                "on_before_optimizer_step before every update, and the next one came without"))));
  end_overlap();
}

void Saver::wait() {
  warming_.request_stop();
  end_overlap();
  while (!background_.is_idle(Interrupt::interval)) interrupt_.check();
  background_.drain();
}

void Saver::wait_alone() {
  const auto step = std::exchange(last_overlapped_step_, std::nullopt);
  if (step && !team_.is_alone() && !background_.is_idle()) team_.session().announce_wait(*step);
  wait();
}

void Saver::update_mirror() {
  if (settings_.mirror.empty()) return;
  owner_.emplace();
  background_.post([this] { nudge_mirror(); });
}

void Saver::nudge_mirror() noexcept {
  reporter_.attempt(-1, settings_.dir, [&] {
    if (auto* mirror = keeper_.mirror()) mirror->catch_up();
  });
}

void Saver::wait_for_mirror() {
  auto* mirror = keeper().mirror();
  if (mirror == nullptr) return;
  mirror->finish(interrupt_.check);
  if (!unresolved_) reporter_.attempt(-1, settings_.dir, [&] { keeper_.prune_spared(); });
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

std::optional<Path> Saver::save(const std::function<SaveJob()>& prepare) {
  const auto flight = std::make_shared<Flight>(settings_, environment_, team_, reporter_, keeper());
  const auto clearance = flight->begin(prepare);
  const auto step = flight->step();
  auto destination = flight->destination();
  if (clearance == Flight::Clearance::unfinished) {
    reporter_.post({Event::Kind::skipped, step, destination, "a callback has failed in this step"});
    return std::nullopt;
  }
  if (clearance != Flight::Clearance::go) {
    if (clearance == Flight::Clearance::stood_in_for) hold(step);
    reporter_.post({Event::Kind::skipped, step, destination, "it exists, and on_existing=skip"});
    return destination;
  }

  reporter_.post({.kind = Event::Kind::started, .step = step, .path = destination});
  const Step held_before = held_step_;
  try {
    if (!flight->is_partial()) hold(step);
    flight->take_off(buffer());
    background_.post([this, flight, held_before] {
      if (!land(*flight)) held_step_ = held_before;
    });
  } catch (...) {
    held_step_ = held_before;
    flight->abandon();
    throw;
  }
  if (auto* pipeline = flight->pipeline(); pipeline != nullptr && flight->overlaps()) {
    pipeline->begin_overlap();
    overlapping_ = flight;
    last_overlapped_step_ = step;
  } else if (pipeline != nullptr) {
    pipeline->snapshot();
  }
  if (settings_.mode == Mode::sync) wait();
  return destination;
}

bool Saver::land(Flight& flight) noexcept {
  const bool committed = reporter_.attempt(flight.step(), flight.destination(), [&] {
    try {
      reporter_.post(flight.commit());
      unresolved_ = nullptr;
    } catch (...) {
      unresolved_ = std::current_exception();
      throw;
    }
  });
  if (!committed) return false;
  reporter_.attempt(flight.step(), settings_.dir, [&] { flight.tidy(); });
  nudge_mirror();
  slowest_seconds_ = std::max<double>(slowest_seconds_, flight.busy_seconds());
  return true;
}

void Saver::add_metrics(Step step, Metrics metrics) {
  if (!keeper_.is_open()) keeper().folder();
  background_.post([this, step, metrics = std::move(metrics)] {
    reporter_.attempt(step, settings_.dir,
                      [&] { keeper_.add_metrics(step, metrics, !unresolved_); });
  });
}

bool Saver::would_rank(const Metrics& metrics) {
  // Most metrics fail the first test, and then training need not wait for a save in flight.
  return keeper_.may_rank(metrics) && keeper().would_rank(metrics);
}

}  // namespace stepkeep
