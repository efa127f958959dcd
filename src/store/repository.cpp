#include "store/repository.hpp"

#include <algorithm>
#include <ranges>

#include "format/keywords.hpp"
#include "format/names.hpp"
#include "io/host_limits.hpp"
#include "policy/lineage.hpp"
#include "settings/validate.hpp"
#include "store/checkpoint/checkpoint_reader.hpp"
#include "store/merge.hpp"
#include "store/rollbacks.hpp"

namespace stepkeep {

std::string why_unusable(Disk disk, const Entry& entry, const Needs& needs,
                         const Settings& settings) try {
  auto reason = why_unfit(entry, needs);
  if (reason.empty() && entry.tier == 0)
    CheckpointReader(disk, entry, settings.verify).verify(thread_count(settings.threads));
  return reason;
} catch (const Error& error) {
  if (!is_damage(error.code())) throw;
  return error.what();
}

Repository::Repository(const Settings& settings, const Environment& environment, Listener report,
                       const Interrupt& interrupt, std::function<void()> on_loss)
    : settings_(settings),
      report_(std::move(report)),
      interrupt_(interrupt),
      environment_(environment),
      home_(open_home(settings, environment, fence_for(settings.dir), report_)),
      ownership_(environment.owner_poll_seconds, std::move(on_loss)) {
  if (const auto& address = settings.mirror; !address.empty()) {
    mirror_ = std::make_unique<BucketTier>(environment.open_bucket(address), address,
                                           Entry::mirror_tier, fence_for(address));
  }
}

Fence Repository::fence_for(const Path& address) {
  return [this, address] { ownership_.confirm(address); };
}

// Reading.

RunView Repository::view_home() {
  return {environment_, settings_.dir, home_->catalog(), retention_of(settings_)};
}

void Repository::read_mirror(bool allows_earlier_attempt) {
  mirror_->refresh();
  const auto own = home_->catalog();
  const auto other = mirror_->catalog();
  const bool starts_afresh = keyword_of(settings_.resume) == Keyword::never;
  if (are_related(own, other) || (starts_afresh && settings_.on_existing == OnExisting::replace) ||
      (allows_earlier_attempt && !starts_afresh &&
       is_earlier_attempt(own.history, other.history, settings_.mirror)))
    return;
  listing_ = Listing::never;
  fail(ErrorCode::already_exists, settings_.mirror, " belongs to another run than ", settings_.dir,
       " holds. Give each run a mirror of its own, or start from that one with an empty dir");
}

void Repository::list_mirror() {
  if (!mirror_) return;
  mirror_->interruptibly(interrupt_, [&] { read_mirror(true); });
  listing_ = home_->is_locked() ? Listing::under_this_lock : Listing::earlier;
}

void Repository::list_mirror_once() try {
  if (listing_ != Listing::under_this_lock) list_mirror();
} catch (const Error& error) {
  if (error.code() != ErrorCode::io || listing_ == Listing::never) throw;
  report_({.message = cat(error.what(), "; going by an earlier listing of the mirror")});
}

RunView Repository::view() {
  process_.set();
  list_mirror_once();
  if (home_->is_locked()) home_->prepare_to_write();
  auto own = home_->is_locked() ? home_->contents() : home_->catalog();
  if (!mirror_) return {environment_, settings_.dir, std::move(own), retention_of(settings_)};
  const auto mirror = mirror_->catalog();
  auto both = merge(own, mirror);
  auto copies = mirror.history;
  std::ranges::copy(mirror.abandoned, std::back_inserter(copies));
  std::erase_if(copies, [&](const Entry& copy) { return is_passed_over(copy, both.journal); });
  return {environment_, settings_.dir, std::move(both), retention_of(settings_), std::move(copies)};
}

HomeTier::Staged Repository::stage_copy_of(const Entry& entry) {
  if (const auto problem = names::entry_name_problem(entry.name); !problem.empty()) {
    fail(ErrorCode::malformed, entry.path, " cannot name a checkpoint: ", problem);
  }
  lock();
  follow_mirror();
  const auto* holder = find_named(home_->history(), entry.name);
  if (holder != nullptr && is_ahead(*holder, entry) && !holder->manifest.partial &&
      why_unusable(environment_.disk, *holder, {}, settings_).empty()) {
    fail(ErrorCode::already_exists, entry.path, " has been replaced by ", holder->path,
         ", which is newer and good. To load it all the same, download it elsewhere");
  }
  // What has the name gives way only once the download is verified, if folders can be renamed.
  const auto if_taken = home_->can_replace() ? PublishMode::replace : PublishMode::supersede;
  return home_->stage(entry, holder != nullptr ? if_taken : PublishMode::add);
}

Entry Repository::publish_copy(const HomeTier::Staged& staged, const Entry& entry) {
  auto copy = entry;
  copy.path = staged.destination;
  copy.tier = 0;
  copy.stays_in_place = false;
  copy.manifest.metrics = {};  // So that `add_metrics` records those that came after the save.
  home_->set_aside(entry.name, cat(entry.path, " takes its place"));
  home_->publish(staged.folder, copy, PublishMode::add);
  copy.manifest.metrics = entry.manifest.metrics;
  home_->add_metrics(copy.manifest.run_id, copy.step(), copy.manifest.metrics);
  return copy;
}

// Writing.

HomeTier& Repository::lock(HomeTier::Purpose purpose) {
  process_.set();
  home_->lock(settings_.commit, purpose);
  if (!home_->can_replace() && settings_.on_existing == OnExisting::replace) {
    home_->unlock();
    fail(ErrorCode::invalid_setting, "on_existing=replace needs to rename folders, which the ",
         "file system of ", settings_.dir,
         " cannot do safely; leave it out, or set commit=rename if the mount renames a folder ",
         "in one step");
  }
  return *home_;
}

OnExit<std::function<void()>> Repository::lock_briefly() {
  const bool was_locked = home_->is_locked();
  lock(HomeTier::Purpose::tidy);
  return OnExit<std::function<void()>>([this, was_locked] {
    if (!was_locked) unlock();
  });
}

RunView Repository::lock_and_view() {
  lock();
  list_mirror_once();
  follow_mirror();
  return view();
}

void Repository::follow_mirror() {
  if (mirror_) follow(merge(home_->contents(), mirror_->catalog()));
}

void Repository::follow(const Catalog& run) {
  const auto& rollbacks = run.journal.rollbacks;
  auto journal = journal_with(home_->contents(), rollbacks);
  if (journal.rollbacks != home_->contents().journal.rollbacks) {
    journal.returning.empty() ? home_->write_journal(std::move(journal))
                              : home_->restore_set_aside(std::move(journal));
  }
  const auto now = home_->history();
  for (const auto& entry : std::views::reverse(now)) {
    const bool is_given_up = std::ranges::count(run.abandoned, entry.path, &Entry::path) > 0;
    if (entry.problem || (contains(run.history, entry) && !is_given_up)) continue;
    home_->set_aside(entry.name, is_abandoned(entry, rollbacks)
                                     ? "a rollback has abandoned it"
                                     : "a later job has gone on without it");
  }
}

// Owning.

void Repository::take_run(HomeTier::Purpose purpose) {
  if (job_ > 0 && (!mirror_ || owns_mirror_)) return;
  lock(purpose);
  ownership_.forget_losses();
  if (!mirror_) {
    take_home(0, purpose);
    return;
  }
  list_mirror_once();
  std::int64_t last_job = 0;
  mirror_->interruptibly(interrupt_, [&] {
    mirror_->require_fit();
    last_job = last_job_in(mirror_->catalog());
  });
  take_home(last_job, purpose);
  mirror_->interruptibly(interrupt_, [&] { take_mirror(); });
}

void Repository::take_home() {
  lock();
  require_no_loss();
  take_home(0, HomeTier::Purpose::write);
}

void Repository::take_home(std::int64_t last_job, HomeTier::Purpose purpose) {
  if (job_ > 0) return;
  last_job = std::max(last_job, last_job_in(home_->contents()));
  try {
    if (const auto place = home_->shared_place()) {
      if (purpose == HomeTier::Purpose::write) home_->require_fit();
      last_job = std::max(last_job, Ownership::last_job_at(*place));
      ownership_.take(*place, last_job + 1);
    }
    home_->take_over();
  } catch (const Error& error) {
    // A full store must still be pruned. No live job can commit there either.
    // A bucket has no error of its own for that.
    const bool may_be_full = names::is_address(settings_.dir)
                                 ? error.code() == ErrorCode::io && !is_transient(error)
                                 : is_out_of_space(error);
    if (purpose == HomeTier::Purpose::write || !may_be_full) throw;
    report_({.message = cat("going on without taking the run: ", error.what())});
  }
  job_ = last_job + 1;
}

void Repository::take_mirror() {
  const std::scoped_lock guard(taking_mirror_);
  if (owns_mirror_) return;
  if (!ownership_.holds(mirror_->address())) {
    const auto last_job =
        std::max(last_job_in(mirror_->catalog()), Ownership::last_job_at(mirror_->place()));
    job_ = std::max<std::int64_t>(job_, last_job + 1);
    ownership_.take(mirror_->place(), job_);
  }
  mirror_->take_over();
  owns_mirror_ = true;
}

/// Else this job's later saves would take the run's line away from the mirror's newer steps.
void Repository::require_home_not_behind() {
  const auto own = home_->catalog();
  const auto both = merge(own, mirror_->catalog());
  const auto* last = newest(both.history);
  if (last == nullptr || contains(own.history, *last)) return;
  fail(ErrorCode::behind, settings_.mirror, " has gone on to ", last->path, ", which ",
       settings_.dir, " lacks. Call restore or on_train_begin before you save");
}

void Repository::unlock() {
  ownership_.release();
  job_ = 0;
  owns_mirror_ = false;
  home_->unlock();
  process_.clear();
  if (listing_ == Listing::under_this_lock) listing_ = Listing::earlier;
}

void Repository::set_aside(const std::function<std::string(const Entry&)>& reason_for) {
  auto journal = home_->contents().journal;
  for (const auto& copy : known_mirror().history) {
    const auto reason = copy.problem ? "" : reason_for(copy);
    if (reason.empty()) continue;
    if (!is_abandoned(copy, journal.rollbacks)) journal.passed_over.insert(passed_over_key(copy));
    if (!contains(home_->history(), copy))
      report_({Event::Kind::set_aside, copy.step(), copy.path, reason});
  }
  if (journal.passed_over != home_->contents().journal.passed_over)
    home_->write_journal(std::move(journal));
  const auto history = home_->history();
  for (const auto& entry : std::views::reverse(history)) {
    if (const auto reason = reason_for(entry); !reason.empty())
      home_->set_aside(entry.name, reason);
  }
}

void Repository::update_pointer(const std::string& pointer) {
  const auto* latest = newest_healthy(home_->history());
  if (!pointer.empty() && latest != nullptr) home_->write_pointer(pointer, *latest);
}

// For copying.

Catalog Repository::prepare_mirror() {
  const bool must_take = job_ > 0 && !owns_mirror_;
  if (must_take || listing_ != Listing::under_this_lock) {
    read_mirror(false);
    listing_ = Listing::under_this_lock;
  }
  if (must_take) {
    require_home_not_behind();
    mirror_->require_fit();
    take_mirror();
  }
  mirror_->prepare_to_write();
  return mirror_->catalog();
}

}  // namespace stepkeep
