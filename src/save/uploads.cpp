#include "save/uploads.hpp"

namespace stepkeep {

void Uploads::request() {
  if (!settings_.mirror.empty()) queue_.post(SaveQueue::Thread::home, [this] { begin(); });
}

void Uploads::begin() noexcept {
  reporter_.attempt(-1, settings_.dir, [&] { replicator_.catch_up(); });
}

void Uploads::wait() {
  queue_.wait();
  replicator_.wait(interrupt_.check);
  if (repository_.consume_prune_deferred() && repository_.home().is_locked())
    reporter_.attempt(-1, settings_.dir, [&] { history_.prune(); });
}

double Uploads::slowest_seconds(double guess) const {
  if (settings_.mirror.empty()) return 0;
  const auto timed = replicator_.slowest_seconds();
  return timed > 0 ? timed : guess;
}

}  // namespace stepkeep
