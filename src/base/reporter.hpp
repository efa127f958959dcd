#pragma once

#include <atomic>
#include <deque>
#include <exception>
#include <mutex>
#include <vector>

#include "stepkeep/event.hpp"

namespace stepkeep {

/// Carries events and failures from any thread to the caller's.
class Reporter {
 public:
  /// Unless `quiet`, each event but `started` and `saved_locally` is also printed to stderr.
  explicit Reporter(bool quiet) : quiet_(quiet) {}

  void set_quiet(bool quiet) { quiet_ = quiet; }

  void add_listener(Listener listener) { listeners_.push_back(std::move(listener)); }

  void post(Event event);
  void warn(Step step, std::filesystem::path path, std::string message) {
    post({Event::Kind::warning, step, std::move(path), std::move(message)});
  }
  void post_skipped(Step step, std::string reason) {
    post({.kind = Event::Kind::skipped, .step = step, .message = std::move(reason)});
  }
  /// A listener that posts here.
  Listener inbox();
  /// Posts a `failed` event for the exception being handled.
  void post_failed(Step step, const std::filesystem::path& path);
  /// Posts that event, and keeps the exception as `keep_failure` does.
  void fail_later(Step step, const std::filesystem::path& path) {
    post_failed(step, path);
    keep_failure(std::current_exception());
  }
  /// Runs part of a background job, and returns whether it succeeded. See `fail_later`.
  template <class Work>
  bool attempt(Step step, const std::filesystem::path& path, const Work& work) noexcept {
    try {
      work();
      return true;
    } catch (...) {
      fail_later(step, path);
      return false;
    }
  }

  /// Keeps `failure` for `take_failure`, unless an earlier one is waiting.
  void keep_failure(std::exception_ptr failure);
  /// Undoes that, if `failure` is still waiting.
  void drop_failure(const std::exception_ptr& failure);

  /// Whether there is anything to deliver or take. It costs one load.
  [[nodiscard]] bool has_news() const { return has_news_; }
  std::exception_ptr take_failure();
  /// Calls the listeners. If one throws, the later events wait for the next call.
  void deliver();
  /// For when listeners can no longer be called. A failure is printed even if `quiet`.
  void print_remaining();

 private:
  bool quiet_;
  std::vector<Listener> listeners_;
  std::mutex mutex_;
  std::deque<Event> events_;
  std::exception_ptr failure_;
  std::atomic<bool> has_news_ = false;
};

void print_event(const Event& event);

}  // namespace stepkeep
