#include "save/replicator.hpp"

#include <ranges>

#include "io/patient_bucket.hpp"
#include "ranks/file_shares.hpp"
#include "store/merge.hpp"

namespace stepkeep {

/// Since the pass began, or its last upload succeeded.
struct Replicator::Failures {
  int busy = 0;
  int other = 0;  ///< One is tried again at once, as no later pass may follow.
  double busy_since = 0;
  bool give_up = false;
};

void Replicator::catch_up() {
  if (repository_.mirror() == nullptr) return;
  const std::scoped_lock guard(mutex_);
  if (!thread_.joinable())
    thread_ = std::jthread([this](const std::stop_token& stop) { work(stop); });
  ++passes_left_;
  changed_.notify_all();
}

void Replicator::wait(const std::function<void()>& interrupt) {
  const auto end = steady_seconds() + settings_.timeout_seconds;
  std::unique_lock lock(mutex_);
  if (std::exchange(has_waited_in_vain_, true)) return;
  while (!changed_.wait_for(lock, Interrupt::interval, [&] { return passes_left_ == 0; })) {
    if (steady_seconds() >= end) {
      reporter_.post({Event::Kind::upload_failed, -1, settings_.dir,
                      cat("the upload to ", settings_.mirror, " did not finish within ",
                          format_number(settings_.timeout_seconds, 6), " s (timeout_seconds)")});
      return;
    }
    lock.unlock();
    interrupt();
    lock.lock();
  }
  has_waited_in_vain_ = false;
}

void Replicator::stop(bool waits) {
  if (!thread_.joinable()) return;
  is_stopping_ = true;
  changed_.notify_all();
  if (waits) wait([] {});
  thread_.request_stop();
  repository_.mirror()->set_cancelled(true);
  thread_.join();
  repository_.mirror()->set_cancelled(false);
  passes_left_ = 0;
  is_stopping_ = has_waited_in_vain_ = false;
  uploaded_.clear();
}

void Replicator::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return passes_left_ > 0; }) && !stop.stop_requested()) {
    lock.unlock();
    best_effort([&] { run_pass(stop); });  // The other channels report a rank that has left.
    repository_.protect("");
    lock.lock();
    if (--passes_left_ == 0) has_waited_in_vain_ = false;
    changed_.notify_all();
  }
}

void Replicator::run_pass(const std::stop_token& stop) {
  auto& mirror = *repository_.mirror();
  const Round round{"an upload", {}, Channel::mirror, stop};
  Failures failures;
  std::optional<Entry> entry;
  double began = 0;
  const auto plan = [&](const auto& ranks) -> std::vector<Share> {
    // A pass that is waiting would find the same to do.
    while (!failures.give_up && passes_left_ == 1 && !stop.stop_requested()) {
      try {
        began = environment_.now();
        entry.reset();
        entry = choose_next();
        if (!entry) break;
        return share_out(*entry, mirror.stage(*entry, PublishMode::add), ranks.size());
      } catch (...) {
        note_failure(failures, entry, stop);
      }
    }
    return {Share{}};  // The pass is over.
  };
  for (Share share; !(share = ranks_.scatter(round, [] {}, plan)).from.empty();) {
    const auto staged = mirror.address() / share.to;
    const auto send = [&] {
      copy_files(share.files, repository_.home(), settings_.dir / share.from, mirror, staged);
    };
    const auto publish = [&](const auto&) {
      const auto& sent = entry.value();
      if (!is_still_there(environment_.disk, sent))
        fail(ErrorCode::not_found, sent.path, " has been moved");
      mirror.publish(staged, sent, PublishMode::add);
      uploaded_.insert(sent.manifest.id);
      const auto seconds = environment_.now() - began;
      slowest_seconds_ = std::max<double>(slowest_seconds_, seconds);
      reporter_.post({Event::Kind::uploaded, sent.step(), sent.path, cat("to ", staged),
                      sent.manifest.bytes(), seconds});
      failures = {};
    };
    try {
      ranks_.gather(round, send, publish);
    } catch (const std::exception&) {
      if (ranks_.is_main()) note_failure(failures, entry, stop);
    }
  }
}

std::optional<Entry> Replicator::choose_next() {
  repository_.protect("");
  const auto remote = repository_.prepare_mirror();
  tidy_mirror(repository_.home().catalog(), remote);

  auto& mirror = *repository_.mirror();
  const auto held = mirror.catalog();
  const auto local = repository_.home().catalog();
  auto both = merge(local, held).history;
  std::erase_if(
      both, [&](const Entry& each) { return each.problem || damaged_.contains(each.manifest.id); });
  const auto dropped = repository_.expendable(both);
  for (const auto& entry : std::views::reverse(both)) {
    if (contains(held.history, entry) || contains(dropped, entry) ||
        uploaded_.contains(entry.manifest.id))
      continue;
    repository_.protect(entry.manifest.id);
    return entry;
  }
  const bool has_finished = repository_.home().final_id() == last_id(local.history);
  copy_exports();
  mirror.mark_final(has_finished ? last_id(held.history) : "");
  return std::nullopt;
}

/// The main rank copies each by itself, as it has written it.
void Replicator::copy_exports() {
  auto& mirror = *repository_.mirror();
  for (const auto& entry : read_exports(environment_.disk, settings_.dir, {})) {
    if (entry.problem || uploaded_.contains(entry.manifest.id) ||
        damaged_.contains(entry.manifest.id))
      continue;
    const auto began = environment_.now();
    try {
      if (const auto place = mirror.add_export(repository_.home(), entry); !place.empty()) {
        reporter_.post({Event::Kind::uploaded, entry.step(), entry.path, cat("to ", place),
                        entry.manifest.bytes(), environment_.now() - began});
      }
    } catch (const Error& error) {
      if (is_damage(error.code())) damaged_.insert(entry.manifest.id);
      throw;
    }
    uploaded_.insert(entry.manifest.id);
  }
}

void Replicator::tidy_mirror(const Catalog& local, const Catalog& remote) {
  auto& mirror = *repository_.mirror();
  // A rollback can make a checkpoint wanted again that was pruned after its upload.
  if (rollbacks_ != local.journal.rollbacks.size()) uploaded_.clear();
  rollbacks_ = local.journal.rollbacks.size();
  auto kept = merge({.journal = merge(local, remote).journal}, remote);
  std::erase_if(kept.journal.late_metrics, [&](const auto& late) {
    const auto is_it = [&](const Entry& each) { return each.manifest.id == late.first; };
    return std::ranges::none_of(kept.history, is_it) &&
           !local.journal.late_metrics.contains(late.first);
  });
  kept.journal.local.reset();
  if (encode_journal(kept.journal) != encode_journal(remote.journal))
    mirror.write_journal(kept.journal);
  try {
    // Once this run has a checkpoint there, no other can commit one.
    if (!kept.history.empty()) mirror.remove_unpublished({});
    if (kept.history.empty() && !local.is_empty()) mirror.remove_unpublished(runs_in(local));
    // As on disk, nothing is pruned before a successor is committed.
    if (!uploaded_.empty()) repository_.prune(mirror, kept.history);
  } catch (const Error& error) {
    reporter_.post({.message = cat("the mirror could not be tidied: ", error.what())});
    repository_.prepare_mirror();  // Uploads matter more, and go on.
  }
}

void Replicator::note_failure(Failures& failures, const std::optional<Entry>& entry,
                              const std::stop_token& stop) {
  const auto error = as_error(std::current_exception());
  // What has been rolled back or replaced meanwhile needs no copy.
  bool is_wanted = !stop.stop_requested();
  if (entry) best_effort([&] { is_wanted &= is_still_there(environment_.disk, *entry); });
  const bool is_busy = is_transient(error);
  if (is_busy) {
    if (failures.busy++ == 0) failures.busy_since = steady_seconds();
    failures.give_up =
        is_stopping_ || steady_seconds() - failures.busy_since >= settings_.timeout_seconds;
  } else if (entry && is_wanted && is_damage(error.code())) {
    damaged_.insert(entry->manifest.id);
  } else {
    failures.give_up = ++failures.other > 1;
  }
  const bool will_wait = is_busy && !failures.give_up;
  if (is_wanted && (!will_wait || failures.busy == 1)) {
    reporter_.post({Event::Kind::upload_failed, entry ? entry->step() : -1,
                    entry ? entry->path : settings_.dir,
                    cat(error.what(), will_wait ? "; trying again" : "")});
  }
  std::unique_lock lock(mutex_);
  if (will_wait)
    changed_.wait_for(lock, stop, back_off(failures.busy), [&] { return is_stopping_.load(); });
}

}  // namespace stepkeep
