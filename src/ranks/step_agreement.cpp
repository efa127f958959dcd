#include "ranks/step_agreement.hpp"

#include <algorithm>

#include "base/clock.hpp"
#include "base/interrupt.hpp"

namespace stepkeep {

BOOST_DESCRIBE_STRUCT(Requests, (), (save, stop, local_save, automatic_save, save_before_signal))

namespace {

/// A third of the time that torchrun gives between SIGTERM and SIGKILL.
constexpr double longest_patience_seconds = 10;

/// Where one rank proposes to act, and how.
struct Vote {
  Step step = 0;
  std::int64_t poll = 0;
  Requests wanted{};
};
BOOST_DESCRIBE_STRUCT(Vote, (), (step, poll, wanted))

Vote combine(const std::vector<Vote>& votes) {
  Vote all;
  for (const auto& [step, poll, wanted] : votes) {
    all = {std::max(all.step, step), std::max(all.poll, poll), all.wanted | wanted};
  }
  return all;
}

/// A paused trainer's step and epoch. Empty if it has not reached the agreed poll.
using Place = std::vector<std::int64_t>;

bool are_at_one_place(const std::vector<Place>& places) {
  return !places[0].empty() && std::ranges::count(places, places[0]) == std::ssize(places);
}

}  // namespace

StepAgreement::StepAgreement(Coordinator& ranks, std::function<Requests()> sense,
                             const std::function<void()>& interrupt, double timeout_seconds)
    : ranks_(ranks),
      sense_(std::move(sense)),
      interrupt_(interrupt),
      patience_seconds_(std::min(longest_patience_seconds, timeout_seconds / 2)),
      began_(steady_seconds()),
      watcher_([this](const std::stop_token& stop) { watch(stop); }) {}

// The trainer's thread.

template <class Ready>
void StepAgreement::pause_trainer(std::unique_lock<std::mutex>& lock, const Ready& ready) {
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

Requests StepAgreement::step_ended() {
  std::unique_lock lock(mutex_);
  const auto step = ++step_;
  polls_ = 0;
  if (std::exchange(pause_at_poll_, std::nullopt)) changed_.notify_all();
  if (failure_ || pause_at_step_)
    pause_trainer(lock, [&] { return !pause_at_step_ || step < pause_at_step_; });
  const auto due = save_at_.upper_bound(step);
  Requests requests;
  for (auto each = save_at_.begin(); each != due; ++each) requests = requests | each->second;
  requests.stop = stop_at_ && step >= stop_at_;
  save_at_.erase(save_at_.begin(), due);
  return requests;
}

bool StepAgreement::polled(std::int64_t epoch) {
  std::unique_lock lock(mutex_);
  ++polls_;
  const auto may_pass = [&] { return !pause_at_poll_ || polls_ < pause_at_poll_; };
  if (!failure_ && may_pass()) return false;
  paused_in_epoch_ = epoch;
  changed_.notify_all();
  pause_trainer(lock, may_pass);
  paused_in_epoch_.reset();
  return std::exchange(stop_in_this_poll_, false);
}

// The voting thread.

void StepAgreement::watch(const std::stop_token& stop) try {
  auto& messenger = ranks_.messenger();
  while (true) {
    auto own = sense_();
    {
      std::unique_lock lock(mutex_);
      own.stop &= !stop_at_ || (polls_ > 0 && polls_tried_at_ != step_);
      if (!own.any()) {
        changed_.wait_for(lock, stop, Seconds(messenger.tick_seconds()), [] { return false; });
      }
    }
    if (stop.stop_requested()) return;
    if (own.any()) {
      messenger.call_vote();
    } else if (!messenger.is_vote_called()) {
      continue;
    }
    vote(own, stop);
  }
} catch (...) {
  const std::scoped_lock guard(mutex_);
  failure_ = std::current_exception();
  changed_.notify_all();
}

void StepAgreement::vote(Requests own, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  // The others hear of a vote within a tick, and its round takes less than two more.
  const auto steps_a_second = static_cast<double>(step_) / (steady_seconds() - began_);
  const auto lead = static_cast<Step>(3 * ranks_.messenger().tick_seconds() * steps_a_second);
  const auto step = step_;
  const Vote proposal{*(pause_at_step_ = step + 1 + lead), *(pause_at_poll_ = polls_ + 1), own};
  lock.unlock();
  const auto agreed = ranks_.gather(
      {"the choice of a step to save at", {}, Channel::vote, stop}, [&] { return proposal; },
      combine);

  const bool try_a_poll = agreed.wanted.stop && agreed.poll > 1;
  lock.lock();
  save_at_.emplace(agreed.step, agreed.wanted);
  if (agreed.wanted.stop && !stop_at_) stop_at_ = agreed.step;
  pause_at_step_.reset();
  pause_at_poll_ = try_a_poll && step_ == step ? std::optional(agreed.poll) : std::nullopt;
  changed_.notify_all();
  lock.unlock();
  if (try_a_poll) try_to_stop_in_poll(agreed.poll, step, stop);
}

void StepAgreement::try_to_stop_in_poll(std::int64_t poll, Step step, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const auto is_there = [&] { return step_ == step && polls_ == poll && paused_in_epoch_; };
  changed_.wait_for(lock, stop, Seconds(patience_seconds_),
                    [&] { return step_ != step || is_there(); });
  const auto place = is_there() ? Place{step, paused_in_epoch_.value_or(0)} : Place();
  lock.unlock();
  const bool gathered = ranks_.gather(
      {"the choice of a poll to stop in", {}, Channel::vote, stop}, [&] { return Place(place); },
      are_at_one_place);
  lock.lock();
  polls_tried_at_ = step;
  stop_in_this_poll_ = gathered;
  pause_at_poll_.reset();
  changed_.notify_all();
}

}  // namespace stepkeep
