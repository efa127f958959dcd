#include "save/uploads.hpp"

#include "store/merge.hpp"

namespace stepkeep {

void Uploads::request() {
  if (!settings_.mirror.empty()) queue_.post(SaveQueue::Thread::home, [this] { begin(); });
}

void Uploads::begin() noexcept {
  reporter_.attempt(-1, settings_.dir, [&] { replicator_.catch_up(); });
}

void Uploads::wait() {
  queue_.wait_with_exports();
  replicator_.wait(interrupt_.check);
  if (repository_.consume_prune_deferred() && repository_.home().is_locked())
    reporter_.attempt(-1, settings_.dir, [&] { history_.prune(); });
}

void Uploads::require_final_step() {
  if (repository_.mirror() == nullptr || repository_.job() == 0) return;
  repository_.require_no_loss();
  const auto mirror = repository_.mirror()->catalog();
  const auto all = merge(repository_.home().contents(), mirror).history;
  const auto* last = newest(all);
  if (last == nullptr) return;
  const auto dropped = repository_.expendable(all);
  const auto is_lacking = [&](const Entry& entry) {
    return !entry.problem && !is_ahead(*last, entry) && !contains(mirror.history, entry) &&
           !contains(dropped, entry);
  };
  const auto* mirrored = newest(mirror.history);
  if (mirrored != nullptr && is_same_save(*mirrored, *last) &&
      std::ranges::none_of(all, is_lacking))
    return;
  const auto cause = replicator_.last_failure();
  fail(ErrorCode::io, "training has ended at ", last->path, ", but ", settings_.mirror,
       " does not end there: ", cause.empty() ? "the upload has outlasted timeout_seconds" : cause,
       ". Keep the folder, and start the job again or run `stepkeep copy ", settings_.dir, ' ',
       settings_.mirror, '`');
}

double Uploads::slowest_seconds(double guess) const {
  if (settings_.mirror.empty()) return 0;
  const auto timed = replicator_.slowest_seconds();
  return timed > 0 ? timed : guess;
}

}  // namespace stepkeep
