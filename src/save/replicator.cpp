#include "save/replicator.hpp"

#include <condition_variable>
#include <ranges>

#include "io/retrying_bucket.hpp"
#include "ranks/file_shares.hpp"
#include "store/folder/folder_tier.hpp"
#include "store/merge.hpp"
#include "store/rollbacks.hpp"

namespace stepkeep {

class Replicator::Passes {
 public:
  void add() {
    const std::scoped_lock guard(mutex_);
    ++left_;
    changed_.notify_all();
  }

  /// Returns false if the passes outlast `seconds`. After that, or an interrupt, it returns true at
  /// once for as long as any are left.
  bool wait_for_all(double seconds, const std::function<void()>& interrupt) {
    const auto end = steady_seconds() + seconds;
    std::unique_lock lock(mutex_);
    if (std::exchange(has_waited_in_vain_, true)) return true;
    while (!changed_.wait_for(lock, Interrupt::interval, [&] { return left_ == 0; })) {
      if (steady_seconds() >= end) return false;
      lock.unlock();
      interrupt();
      lock.lock();
    }
    has_waited_in_vain_ = false;
    return true;
  }

  /// From now on, a busy server is not outwaited.
  void begin_stopping() {
    const std::scoped_lock guard(mutex_);
    is_stopping_ = true;
    changed_.notify_all();
  }

  void reset() {
    const std::scoped_lock guard(mutex_);
    left_ = 0;
    is_stopping_ = has_waited_in_vain_ = false;
  }

  // For the thread.

  /// Returns false once the thread must end.
  bool wait_for_next(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    return changed_.wait(lock, stop, [&] { return left_ > 0; }) && !stop.stop_requested();
  }

  void finish_one() {
    const std::scoped_lock guard(mutex_);
    if (--left_ == 0) has_waited_in_vain_ = false;
    changed_.notify_all();
  }

  bool is_last() {
    const std::scoped_lock guard(mutex_);
    return left_ == 1;
  }

  bool is_stopping() {
    const std::scoped_lock guard(mutex_);
    return is_stopping_;
  }

  void pause_unless_stopping(Seconds time, const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, stop, time, [&] { return is_stopping_; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::int64_t left_ = 0;
  bool is_stopping_ = false;
  bool has_waited_in_vain_ = false;
};

/// A failed upload begins again as a whole. Single requests are for RetryingBucket to repeat.
class Replicator::Uploader {
 public:
  Uploader(Replicator& owner, std::stop_token stop)
      : settings_(owner.settings_),
        environment_(owner.environment_),
        repository_(owner.repository_),
        ranks_(owner.ranks_),
        reporter_(owner.reporter_),
        passes_(*owner.passes_),
        slowest_seconds_(owner.slowest_seconds_),
        damaged_(owner.damaged_),
        last_failure_(owner.last_failure_),
        stop_(std::move(stop)) {}

  void run() {
    while (passes_.wait_for_next(stop_)) {
      best_effort([&] { run_pass(); });  // The other channels report a rank that has left.
      repository_.protect(Repository::Use::uploading, "");
      passes_.finish_one();
    }
  }

 private:
  /// Since the pass began, or its last upload succeeded.
  struct Failures {
    int busy = 0;
    int other = 0;  ///< One is tried again at once, as no later pass may follow.
    double busy_since = 0;
    bool give_up = false;
  };

  void run_pass();

  // On the main rank.
  std::optional<Entry> choose_next();
  void copy_exports();
  /// Only the run's owner passes on more than the metrics.
  void update_journal(const Catalog& remote, bool is_owner);
  void tidy_mirror();
  /// Handles the current exception, and pauses if the server is busy.
  void note_failure(Failures& failures, const std::optional<Entry>& entry);

  const Settings& settings_;
  const Environment& environment_;
  Repository& repository_;
  Coordinator& ranks_;
  Reporter& reporter_;
  Passes& passes_;
  std::atomic<double>& slowest_seconds_;
  Locked<std::set<std::string>>& damaged_;
  Locked<std::string>& last_failure_;
  std::stop_token stop_;

  FolderTier folder_{environment_.disk, settings_.dir};
  BucketTier& mirror_ = *repository_.mirror();
  std::set<std::string> uploaded_;  ///< Ids, since the last rollback.
  std::vector<Rollback> rollbacks_;
};

Replicator::Replicator(const Settings& settings, const Environment& environment,
                       Repository& repository, Coordinator& ranks, Reporter& reporter)
    : settings_(settings),
      environment_(environment),
      repository_(repository),
      ranks_(ranks),
      reporter_(reporter),
      passes_(std::make_unique<Passes>()) {}

Replicator::~Replicator() = default;

void Replicator::catch_up() {
  if (repository_.mirror() == nullptr) return;
  const auto thread = thread_.lock();
  if (!thread->joinable())
    *thread =
        std::jthread([this](std::stop_token stop) { Uploader(*this, std::move(stop)).run(); });
  passes_->add();
}

void Replicator::wait(const std::function<void()>& interrupt) {
  if (passes_->wait_for_all(settings_.timeout_seconds, interrupt)) return;
  reporter_.post({Event::Kind::upload_failed, -1, settings_.dir,
                  cat("the upload to ", settings_.mirror, " did not finish within ",
                      format_number(settings_.timeout_seconds, 6), " s (timeout_seconds)")});
}

void Replicator::stop(bool waits) {
  const auto thread = thread_.lock();
  if (!thread->joinable()) return;
  passes_->begin_stopping();
  if (waits) wait([] {});
  thread->request_stop();
  repository_.mirror()->set_cancelled(true);
  thread->join();
  repository_.mirror()->set_cancelled(false);
  passes_->reset();
}

void Replicator::Uploader::run_pass() {
  const Round round{"an upload", {}, Channel::mirror, stop_};
  Failures failures;
  std::optional<Entry> entry;
  double began = 0;
  const auto plan = [&](const auto& ranks) -> std::vector<Share> {
    // A pass that is waiting would find the same to do.
    while (!failures.give_up && passes_.is_last() && !stop_.stop_requested()) {
      try {
        began = environment_.now();
        entry.reset();
        entry = choose_next();
        if (!entry) break;
        const auto staged = mirror_.stage(*entry);
        return share_out(*entry, mirror_.files(), staged, mirror_.catalog().history, ranks.size());
      } catch (...) {
        note_failure(failures, entry);
      }
    }
    return {Share{}};  // The pass is over.
  };
  for (Share share; !(share = ranks_.scatter(round, [] {}, plan)).from.empty();) {
    const auto staged = mirror_.address() / share.to;
    const auto send = [&] {
      copy_files(share.files, folder_.files(), settings_.dir / share.from, mirror_.files(), staged);
    };
    const auto publish = [&](const auto&) {
      const auto& sent = entry.value();
      if (!is_still_there(environment_.disk, sent))
        fail(ErrorCode::not_found, sent.path, " has been moved");
      mirror_.publish(staged, sent);
      uploaded_.insert(sent.manifest.id);
      auto shed_copies = mirror_.catalog().history;
      std::erase_if(shed_copies, [&](const Entry& copy) {
        return copy.manifest.id != sent.manifest.id || is_same_save(copy, sent);
      });
      mirror_.remove(shed_copies);
      const auto seconds = environment_.now() - began;
      slowest_seconds_ = std::max<double>(slowest_seconds_, seconds);
      reporter_.post({Event::Kind::uploaded, sent.step(), sent.path, cat("to ", staged),
                      sent.manifest.bytes(), seconds});
      failures = {};
      last_failure_.set("");
    };
    try {
      ranks_.gather(round, send, publish);
    } catch (const std::exception&) {
      if (ranks_.is_main()) note_failure(failures, entry);
    }
  }
}

std::optional<Entry> Replicator::Uploader::choose_next() {
  repository_.protect(Repository::Use::uploading, "");
  const bool is_owner = repository_.job() > 0;
  update_journal(repository_.prepare_mirror(), is_owner);
  if (!is_owner) {
    copy_exports();
    return std::nullopt;
  }
  tidy_mirror();

  const auto held = mirror_.catalog();
  const auto local = folder_.catalog();
  auto both = merge(local, held).history;
  std::erase_if(both, [&](const Entry& each) {
    return each.problem || damaged_.lock()->contains(each.manifest.id);
  });
  const auto dropped = repository_.expendable(both);
  for (const auto& entry : std::views::reverse(both)) {
    if (contains(dropped, entry) || uploaded_.contains(entry.manifest.id)) continue;
    // After a rollback, the run may end at a checkpoint whose copy another host has shed.
    const bool must_be_whole = &entry == &both.back() && entry.is_whole();
    const auto serves = [&](const Entry& copy) {
      return copy.manifest.id == entry.manifest.id && !(must_be_whole && copy.is_shed());
    };
    if (std::ranges::any_of(held.history, serves)) continue;
    repository_.protect(Repository::Use::uploading, entry.manifest.id);
    return entry;
  }
  const bool has_finished = folder_.final_id() == last_id(local.history);
  copy_exports();
  mirror_.mark_final(has_finished ? last_id(held.history) : "");
  return std::nullopt;
}

/// The main rank copies each export by itself, as it has written it.
void Replicator::Uploader::copy_exports() {
  for (const auto& entry : read_exports(environment_.disk, settings_.dir, {})) {
    if (entry.problem || uploaded_.contains(entry.manifest.id) ||
        damaged_.lock()->contains(entry.manifest.id))
      continue;
    const auto began = environment_.now();
    try {
      if (const auto place = mirror_.add_export(folder_.files(), entry); !place.empty()) {
        reporter_.post({Event::Kind::uploaded, entry.step(), entry.path, cat("to ", place),
                        entry.manifest.bytes(), environment_.now() - began});
      }
    } catch (const Error& error) {
      if (is_damage(error.code())) damaged_.lock()->insert(entry.manifest.id);
      throw;
    }
    uploaded_.insert(entry.manifest.id);
  }
}

void Replicator::Uploader::update_journal(const Catalog& remote, bool is_owner) {
  const auto local = folder_.catalog();
  // A rollback can make a checkpoint wanted again that was pruned after its upload.
  if (std::exchange(rollbacks_, local.journal.rollbacks) != rollbacks_) uploaded_.clear();
  auto both = merge(local, remote).journal;
  auto journal = remote.journal;
  if (is_owner) {
    journal = journal_with(remote, std::move(both.rollbacks));
    journal.returning.clear();
    journal.passed_over = std::move(both.passed_over);
  }
  journal.late_metrics = std::move(both.late_metrics);
  std::erase_if(journal.late_metrics, [&](const auto& late) {
    const Entry named{.manifest = {.id = late.first}};
    return !contains(remote.history, named) && !contains(remote.abandoned, named) &&
           !local.journal.late_metrics.contains(late.first);
  });
  if (encode_journal(journal) != encode_journal(remote.journal))
    mirror_.write_journal(std::move(journal));
}

void Replicator::Uploader::tidy_mirror() try {
  mirror_.remove_unpublished();
  // As on disk, nothing is pruned before a successor is committed.
  if (!uploaded_.empty()) repository_.prune_mirror(folder_.catalog().history);
} catch (const Error& error) {
  if (error.code() == ErrorCode::locked) throw;
  reporter_.post({.message = cat("the mirror could not be tidied: ", error.what())});
  repository_.prepare_mirror();  // Uploads matter more, and go on.
}

void Replicator::Uploader::note_failure(Failures& failures, const std::optional<Entry>& entry) {
  const auto error = as_error(std::current_exception());
  if (error.code() == ErrorCode::locked) {
    reporter_.fail_later(-1, settings_.dir);
    failures.give_up = true;
    return;
  }
  // What has been rolled back or replaced meanwhile needs no copy.
  bool is_wanted = !stop_.stop_requested();
  if (entry) best_effort([&] { is_wanted &= is_still_there(environment_.disk, *entry); });
  const bool is_busy = is_transient(error);
  if (is_busy) {
    if (failures.busy++ == 0) failures.busy_since = steady_seconds();
    failures.give_up = passes_.is_stopping() ||
                       steady_seconds() - failures.busy_since >= settings_.timeout_seconds;
  } else if (entry && is_wanted && is_damage(error.code())) {
    damaged_.lock()->insert(entry->manifest.id);
  } else {
    failures.give_up = ++failures.other > 1;
  }
  const bool will_wait = is_busy && !failures.give_up;
  if (is_wanted) last_failure_.set(error.what());
  if (is_wanted && (!will_wait || failures.busy == 1)) {
    reporter_.post({Event::Kind::upload_failed, entry ? entry->step() : -1,
                    entry ? entry->path : settings_.dir,
                    cat(error.what(), will_wait ? "; trying again" : "")});
  }
  if (will_wait) passes_.pause_unless_stopping(back_off(failures.busy), stop_);
}

}  // namespace stepkeep
