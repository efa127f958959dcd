#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace stepkeep {

/// Runs jobs one after the other, on a thread that exists only while there are any.
/// `post` and `drain` belong to one thread at a time.
class Background {
 public:
  ~Background() { drain(); }

  /// `job` must not throw.
  void post(std::function<void()> job);
  /// Returns when every job has run.
  void drain();
  /// Whether every job has run, after waiting for that no longer than `patience`.
  bool is_idle(std::chrono::milliseconds patience = {});

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable became_idle_;
  std::deque<std::function<void()>> jobs_;
  bool running_ = false;
  std::thread thread_;
};

}  // namespace stepkeep
