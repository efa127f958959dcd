#include "store/bucket/bucket_home.hpp"

#include "format/names.hpp"
#include "format/pointer.hpp"
#include "policy/lineage.hpp"

namespace stepkeep {

BucketHome::BucketHome(std::unique_ptr<Bucket> bucket, const Path& address, double patience,
                       Fence fence, Listener report)
    : objects_(std::move(bucket), address, 0, std::move(fence)),
      patience_(patience),
      report_(std::move(report)) {}

/// Nothing in a bucket is moved, so what is off the line is set aside. Nothing there
/// keeps a save out either, since one whose name is taken gets a spare folder.
Catalog BucketHome::known() {
  auto found = objects_.catalog();
  found.set_aside = std::exchange(found.abandoned, {});
  found.others.clear();
  return found;
}

Catalog BucketHome::catalog() {
  if (!is_locked_) objects_.refresh();
  return known();
}

void BucketHome::lock(CommitMode /*mode*/, Purpose /*purpose*/) {
  is_locked_ ? objects_.prepare_to_write() : objects_.refresh();
  contents_ = known();
  is_locked_ = true;
}

void BucketHome::unlock() {
  bucket_.set_patience(0);
  is_locked_ = false;
  pointer_text_.clear();
  contents_ = {};
}

void BucketHome::take_over() {
  bucket_.set_patience(patience_);
  objects_.take_over();
  try {
    objects_.remove_unpublished();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::locked) throw;
    report_({.message = cat("an unfinished upload could not be cleared: ", error.what())});
  }
  contents_ = known();
}

void BucketHome::prepare_to_write() {
  objects_.prepare_to_write();
  contents_ = known();
}

HomeTier::Staged BucketHome::stage(const Entry& entry, PublishMode mode) {
  if (mode == PublishMode::supersede) set_aside(entry.name, "a complete save of its step follows");
  try {
    const auto folder = objects_.stage(entry);
    return {folder, folder};
  } catch (...) {
    abandon({});
    throw;
  }
}

void BucketHome::publish(const Path& staged, Entry entry, PublishMode /*mode*/) {
  objects_.publish(staged, entry);
  entry.stays_in_place = true;
  const auto place = std::ranges::upper_bound(contents_.history, entry, is_older);
  contents_.history.insert(place, std::move(entry));
}

void BucketHome::abandon(const Path& /*staged*/) noexcept {
  bucket_.set_patience(0);
  best_effort([&] {
    prepare_to_write();
    objects_.remove_unpublished();
  });
  bucket_.set_patience(patience_);
}

void BucketHome::remove(const History& entries) {
  objects_.remove(entries);
  for (const auto& entry : entries) {
    report_({.kind = Event::Kind::pruned, .step = entry.step(), .path = entry.path});
    for (auto* group : {&contents_.history, &contents_.set_aside})
      std::erase_if(*group, [&](const Entry& each) { return each.path == entry.path; });
  }
}

void BucketHome::shed(const Shedding& plan) {
  objects_.shed(plan);
  contents_ = known();
}

void BucketHome::clean_up_after(const std::string& name, PublishMode mode) {
  prepare_to_write();  // An evaluator may have recorded metrics meanwhile, or another job begun.
  if (mode != PublishMode::replace) return;
  const auto successor = find_named(history(), name)->path;
  const auto is_replaced = [&](const Entry& each) {
    return each.name == name && each.path != successor;
  };
  History replaced;
  std::ranges::copy_if(history(), std::back_inserter(replaced), is_replaced);
  objects_.remove(replaced);
  std::erase_if(contents_.history, is_replaced);
}

void BucketHome::set_aside(const std::string& name, const std::string& reason) {
  const auto* found = find_named(history(), name);
  if (found == nullptr) return;
  auto entry = *found;
  if (!is_abandoned(entry, contents_.journal.rollbacks)) {
    auto journal = contents_.journal;
    journal.passed_over.insert(passed_over_key(entry));
    write_journal(std::move(journal));
  }
  report_({Event::Kind::set_aside, entry.step(), entry.path, reason});
  std::erase_if(contents_.history, [&](const Entry& each) { return each.path == entry.path; });
  contents_.set_aside.push_back(std::move(entry));
}

void BucketHome::restore_set_aside(Journal journal) {
  write_journal(std::move(journal));
  contents_ = known();
}

void BucketHome::write_journal(Journal journal) {
  objects_.write_journal(journal);
  contents_.journal = std::move(journal);
}

void BucketHome::mark_final(const std::string& id) {
  best_effort([&] {
    if (is_locked_) objects_.mark_final(id);
  });
}

void BucketHome::write_pointer(const std::string& pointer, const Entry& latest) {
  auto text =
      encode_pointer(objects_.address() / pointer, latest.path.filename().native(), latest.step());
  if (text == pointer_text_) return;
  objects_.write_pointer(pointer, text);
  pointer_text_ = std::move(text);
}

}  // namespace stepkeep
