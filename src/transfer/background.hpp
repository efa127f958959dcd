#pragma once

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

 private:
  void run();

  std::mutex mutex_;
  std::deque<std::function<void()>> jobs_;
  bool running_ = false;
  std::thread thread_;
};

}  // namespace stepkeep
