#include "base/background.hpp"

#include <utility>

namespace stepkeep {

void Background::post(std::function<void()> job) {
  const std::scoped_lock guard(mutex_);
  if (!running_) {
    drain();  // The old thread has let go of the mutex for the last time.
    thread_ = std::thread([this] { run(); });
    running_ = true;
  }
  jobs_.push_back(std::move(job));
}

void Background::drain() {
  if (thread_.joinable()) thread_.join();
}

bool Background::is_idle(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  return became_idle_.wait_for(lock, patience, [&] { return !running_; });
}

void Background::run() {
  while (true) {
    std::function<void()> job;
    {
      const std::scoped_lock guard(mutex_);
      running_ = !jobs_.empty();
      if (!running_) {
        became_idle_.notify_all();
        return;
      }
      job = std::move(jobs_.front());
      jobs_.pop_front();
    }
    job();
  }
}

}  // namespace stepkeep
