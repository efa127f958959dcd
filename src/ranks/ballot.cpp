#include "ranks/ballot.hpp"

#include <algorithm>
#include <chrono>

#include "environment.hpp"
#include "run/interrupt.hpp"

namespace stepkeep {
namespace {

using boost::json::object;
using Seconds = std::chrono::duration<double>;

/// A third of the time that torchrun gives between SIGTERM and SIGKILL.
constexpr double longest_patience_seconds = 10;

/// The largest of each number that the ranks have named.
Team::Answers take_largest(const std::vector<Json>& votes) {
  auto result = votes.front().as_object();
  for (const auto& vote : votes) {
    for (auto& field : result) {
      field.value() = std::max(field.value().as_int64(), vote.at(field.key()).as_int64());
    }
  }
  return Team::to_all(result);
}

Team::Answers are_at_one_place(const std::vector<Json>& places) {
  const auto is_there = [&](const Json& place) { return !place.is_null() && place == places[0]; };
  return Team::to_all(std::ranges::all_of(places, is_there));
}

}  // namespace

Ballot::Ballot(Team& team, std::function<Wishes()> sense, const std::function<void()>& interrupt,
               double timeout_seconds)
    : team_(team),
      sense_(std::move(sense)),
      interrupt_(interrupt),
      patience_seconds_(std::min(longest_patience_seconds, timeout_seconds / 2)),

      began_(steady_seconds()),
      watcher_([this](const std::stop_token& stop) { watch(stop); }) {}

// The trainer's thread.

template <class Ready>
void Ballot::hold_trainer(std::unique_lock<std::mutex>& lock, const Ready& ready) {
  while (!changed_.wait_for(lock, Interrupt::interval, [&] { return failure_ || ready(); })) {
    // An interrupted trainer is no longer at its poll.
    const auto paused = std::exchange(paused_in_epoch_, std::nullopt);
    lock.unlock();
    interrupt_();
    lock.lock();
    paused_in_epoch_ = paused;
    changed_.notify_all();
  }
  if (failure_) std::rethrow_exception(failure_);
}

Wishes Ballot::step_ended() {
  std::unique_lock lock(mutex_);
  const auto step = ++step_;
  polls_ = 0;
  if (std::exchange(poll_fence_, std::nullopt)) changed_.notify_all();
  if (failure_ || step_fence_)
    hold_trainer(lock, [&] { return !step_fence_ || step < step_fence_; });
  const auto due = save_at_.upper_bound(step);
  const Wishes wishes{.save = due != save_at_.begin(), .stop = stop_at_ && step >= stop_at_};
  save_at_.erase(save_at_.begin(), due);
  return wishes;
}

bool Ballot::polled(std::int64_t epoch) {
  std::unique_lock lock(mutex_);
  ++polls_;
  const auto may_pass = [&] { return !poll_fence_ || polls_ < poll_fence_; };
  if (!failure_ && may_pass()) return false;
  paused_in_epoch_ = epoch;
  changed_.notify_all();
  hold_trainer(lock, may_pass);
  paused_in_epoch_.reset();
  return std::exchange(stop_in_this_poll_, false);
}

// The ballot's thread.

Json Ballot::meet(std::string_view call, const Json& facts, const Team::Decide& decide,
                  const std::stop_token& stop) {
  return team_.meet_until(
      stop, Line::ballot, call, [&] { return Team::Report{.facts = facts}; }, decide);
}

void Ballot::watch(const std::stop_token& stop) try {
  auto& session = team_.session();
  while (true) {
    auto own = sense_();
    {
      std::unique_lock lock(mutex_);
      own.stop &= !stop_at_ || (polls_ > 0 && polls_tried_at_ != step_);
      if (!own.save && !own.stop) {
        changed_.wait_for(lock, stop, Seconds(session.tick_seconds()), [] { return false; });
      }
    }
    if (stop.stop_requested()) return;
    if (own.save || own.stop) {
      session.call_ballot();
    } else if (!session.is_ballot_called()) {
      continue;
    }
    vote(own, stop);
  }
} catch (...) {
  const std::scoped_lock guard(mutex_);
  failure_ = std::current_exception();
  changed_.notify_all();
}

void Ballot::vote(Wishes own, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  // The others hear of a ballot within a tick, and its round takes less than two more.
  const auto steps_a_second = static_cast<double>(step_) / (steady_seconds() - began_);
  const auto lead = static_cast<Step>(3 * team_.session().tick_seconds() * steps_a_second);
  const auto step = step_;
  const object proposal{{"step", *(step_fence_ = step + 1 + lead)},
                        {"poll", *(poll_fence_ = polls_ + 1)},
                        {"save", own.save ? 1 : 0},
                        {"stop", own.stop ? 1 : 0}};
  lock.unlock();
  const auto result = meet("the choice of a step to save at", proposal, take_largest, stop);

  const auto agreed = [&](std::string_view field) { return result.at(field).as_int64(); };
  const bool try_a_poll = agreed("stop") > 0 && agreed("poll") > 1;
  lock.lock();
  if (agreed("save") > 0) save_at_.insert(agreed("step"));
  if (agreed("stop") > 0 && !stop_at_) stop_at_ = agreed("step");
  step_fence_.reset();
  poll_fence_ = try_a_poll && step_ == step ? std::optional(agreed("poll")) : std::nullopt;
  changed_.notify_all();
  lock.unlock();
  if (try_a_poll) gather_in_a_poll(agreed("poll"), step, stop);
}

void Ballot::gather_in_a_poll(std::int64_t poll, Step step, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const auto is_there = [&] { return step_ == step && polls_ == poll && paused_in_epoch_; };
  changed_.wait_for(lock, stop, Seconds(patience_seconds_),
                    [&] { return step_ != step || is_there(); });
  const auto place = is_there() ? Json{step, paused_in_epoch_.value_or(0)} : Json();
  lock.unlock();
  const auto gathered = meet("the choice of a poll to stop in", place, are_at_one_place, stop);
  lock.lock();
  polls_tried_at_ = step;
  stop_in_this_poll_ = gathered.as_bool();
  poll_fence_.reset();
  changed_.notify_all();
}

}  // namespace stepkeep
