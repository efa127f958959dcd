#include "base/reporter.hpp"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "base/fail.hpp"

namespace stepkeep {

void print_event(const Event& event) {
  if (event.kind == Event::Kind::started || event.kind == Event::Kind::saved_locally) return;
  std::fputs(cat("stepkeep: ", to_string(event), '\n').c_str(), stderr);
}

void Reporter::post(Event event) {
  const std::scoped_lock guard(mutex_);
  events_.push_back(std::move(event));
  has_news_ = true;
}

Listener Reporter::inbox() {
  return [this](const Event& event) { post(event); };
}

void Reporter::post_failed(Step step, const std::filesystem::path& path) {
  post({.kind = Event::Kind::failed,
        .step = step,
        .path = path,
        .message = as_error(std::current_exception()).what()});
}

void Reporter::keep_failure(std::exception_ptr failure) {
  const std::scoped_lock guard(mutex_);
  if (!failure_) failure_ = std::move(failure);
  has_news_ = true;
}

void Reporter::drop_failure(const std::exception_ptr& failure) {
  const std::scoped_lock guard(mutex_);
  if (failure_ == failure) failure_ = nullptr;
}

std::exception_ptr Reporter::take_failure() {
  const std::scoped_lock guard(mutex_);
  return std::exchange(failure_, nullptr);
}

void Reporter::print_remaining() {
  const std::scoped_lock guard(mutex_);
  // Without a listener, nobody has heard of a failure that was delivered but never thrown.
  if (failure_ && quiet_ && listeners_.empty() &&
      std::ranges::count(events_, Event::Kind::failed, &Event::kind) == 0) {
    print_event({.kind = Event::Kind::failed, .message = as_error(failure_).what()});
  }
  for (const auto& event : std::exchange(events_, {})) {
    if (!quiet_ || event.kind == Event::Kind::failed) print_event(event);
  }
}

void Reporter::deliver() {
  while (true) {
    Event event;
    {
      const std::scoped_lock guard(mutex_);
      if (events_.empty()) {
        has_news_ = failure_ != nullptr;
        return;
      }
      event = std::move(events_.front());
      events_.pop_front();
    }
    if (!quiet_) print_event(event);
    for (const auto& listener : listeners_) listener(event);
  }
}

}  // namespace stepkeep
