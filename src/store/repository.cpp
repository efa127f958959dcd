#include "store/repository.hpp"

#include <algorithm>
#include <ranges>

#include "base/parallel.hpp"
#include "format/keywords.hpp"
#include "format/names.hpp"
#include "policy/retention.hpp"
#include "settings/validate.hpp"
#include "store/checkpoint/checkpoint_reader.hpp"
#include "store/merge.hpp"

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
                       const Interrupt& interrupt)
    : settings_(settings),
      report_(std::move(report)),
      interrupt_(interrupt),
      environment_(environment),
      home_(open_home(settings, environment, report_)) {
  if (const auto& address = settings.mirror; !address.empty()) {
    mirror_ =
        std::make_unique<BucketTier>(environment.open_bucket(address), address, Entry::mirror_tier);
  }
}

// Reading.

RunView Repository::view_home() {
  return {environment_, settings_.dir, home_->catalog(), retention_of(settings_)};
}

void Repository::read_mirror(bool may_drop_earlier_attempt) {
  mirror_->refresh();
  const auto own = home_->catalog();
  const auto other = mirror_->catalog();
  const auto own_runs = runs_in(own);
  const auto other_runs = runs_in(other);
  const bool are_related =
      own_runs.empty() || other_runs.empty() ||
      std::ranges::any_of(own_runs, [&](const auto& run) { return other_runs.contains(run); });
  const bool starts_over = settings_.on_existing == OnExisting::replace &&
                           keyword_of(settings_.resume) == Keyword::never;
  const bool fits = are_related || starts_over;
  const bool drops_home = !fits && may_drop_earlier_attempt &&
                          keyword_of(settings_.resume) != Keyword::never &&
                          is_earlier_attempt(own.history, other.history, settings_.mirror);
  const auto status = mirror_status_.lock();
  status->home_is_earlier_attempt = drops_home;
  if (fits || drops_home) return;
  status->listing = Listing::never;
  fail(ErrorCode::already_exists, settings_.mirror, " belongs to another run than ", settings_.dir,
       " holds. Give each run a mirror of its own, or start from that one with an empty dir");
}

void Repository::list_mirror() {
  if (!mirror_) return;
  mirror_->interruptibly(interrupt_, [&] { read_mirror(true); });
  mirror_status_.lock()->listing = home_->is_locked() ? Listing::under_this_lock : Listing::earlier;
}

void Repository::close_unfinished_uploads() {
  if (!mirror_) return;
  list_mirror();
  try {
    mirror_->interruptibly(interrupt_, [&] { mirror_->close_unfinished(); });
  } catch (const Error& error) {
    if (error.code() != ErrorCode::io) throw;  // The uploads will report it.
  }
}

RunView Repository::view() {
  owner_.set();
  try {
    if (listing() != Listing::under_this_lock) list_mirror();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::io || listing() == Listing::never) throw;
    report_({.message = cat(error.what(), "; going by an earlier listing of the mirror")});
  }
  if (home_->is_locked()) home_->prepare_to_write();
  auto own = home_->is_locked() ? home_->contents() : home_->catalog();
  if (mirror_status_.get().home_is_earlier_attempt) own.history.clear();
  auto mirror = known_mirror();
  auto both = merge(own, mirror);
  move_passed_over(mirror, both.journal.passed_over);
  return {environment_, settings_.dir, std::move(both), retention_of(settings_),
          std::move(mirror.history)};
}

Path Repository::stage_copy_of(const Entry& entry) {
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
  return home_->stage(entry, holder != nullptr ? if_taken : PublishMode::add).folder;
}

Entry Repository::publish_copy(const Path& staged, const Entry& entry) {
  auto copy = entry;
  copy.path = settings_.dir / entry.name;
  copy.tier = 0;
  copy.stays_in_place = false;
  copy.manifest.metrics = {};  // So that `add_metrics` records those that came after the save.
  home_->set_aside(entry.name, "the mirror's checkpoint of that name takes its place");
  home_->publish(staged, copy, PublishMode::add);
  copy.manifest.metrics = entry.manifest.metrics;
  home_->add_metrics(copy.manifest.run_id, copy.step(), copy.manifest.metrics);
  return copy;
}

// Writing.

HomeTier& Repository::lock(HomeTier::Purpose purpose) {
  owner_.set();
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
  auto run = view();
  follow_mirror();
  return run;
}

void Repository::follow_mirror() {
  if (!mirror_) return;
  if (std::exchange(mirror_status_.lock()->home_is_earlier_attempt, false)) {
    for (const auto& entry : History(home_->history())) {
      home_->set_aside(entry.name,
                       "it was never uploaded, and the job has since begun again elsewhere");
    }
  }
  const auto mirror = known_mirror();
  auto journal = home_->contents().journal;
  auto rollbacks = merge(home_->contents(), mirror).journal.rollbacks;
  if (rollbacks == journal.rollbacks) return;
  journal.rollbacks = rollbacks;
  home_->write_journal(std::move(journal));
  set_aside([&](const Entry& entry) {
    return is_abandoned(entry, rollbacks) ? "a rollback has abandoned it" : "";
  });
}

void Repository::unlock() {
  home_->unlock();
  owner_.clear();
  const auto status = mirror_status_.lock();
  if (status->listing == Listing::under_this_lock) status->listing = Listing::earlier;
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

// Pruning.

History Repository::expendable(const History& history) const {
  const bool replaces = settings_.on_existing == OnExisting::replace;
  History entries;
  for (const auto* entry : to_prune(history, retention_of(settings_), replaces))
    entries.push_back(*entry);
  return entries;
}

History Repository::to_delete_now(const History& history) {
  const auto pruning = pruning_.lock();
  if (pruning->is_paused) return {};
  auto entries = expendable(history);
  const auto is_protected = [&](const Entry& entry) {
    return entry.manifest.id == pruning->protected_id;
  };
  pruning->is_deferred |= std::erase_if(entries, is_protected) > 0;
  return entries;
}

void Repository::prune_home(const std::string& spared_id) {
  auto entries = to_delete_now(home_->history());
  std::erase_if(entries, [&](const Entry& entry) { return entry.manifest.id == spared_id; });
  home_->remove(entries);
}

// For copying.

Catalog Repository::prepare_mirror() {
  if (listing() != Listing::under_this_lock) {
    read_mirror(false);
    mirror_status_.lock()->listing = Listing::under_this_lock;
  }
  mirror_->prepare_to_write();
  return mirror_->catalog();
}

void Repository::prune_mirror(const History& history) {
  const auto entries = to_delete_now(history);
  mirror_->remove(entries);
  for (const auto& entry : entries) {
    report_({.kind = Event::Kind::pruned,
             .step = entry.step(),
             .message = cat("from the mirror, ", entry.path)});
  }
}

}  // namespace stepkeep
