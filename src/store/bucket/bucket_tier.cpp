#include "store/bucket/bucket_tier.hpp"

#include <algorithm>

#include "format/names.hpp"
#include "store/copy_files.hpp"
#include "store/merge.hpp"

namespace stepkeep {
namespace {

std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

std::string claim_of(const Entry& entry) {
  return cat(entry.manifest.run_id, ' ', entry.manifest.id, '\n');
}

class IncomingObject final : public IncomingFile {
 public:
  IncomingObject(Bucket& bucket, std::string key) : bucket_(bucket), key_(std::move(key)) {}

  void write_in_parallel(const FilePart& part) override {
    if (part.count == 1) {
      bucket_.write(key_, part.bytes, IfTaken::fail);
      return;
    }
    std::unique_lock lock(mutex_);
    const auto upload = upload_ ? *upload_ : upload_.emplace(bucket_.begin_upload(key_));
    receipts_.resize(part.count);
    lock.unlock();
    auto receipt = bucket_.write_part(upload, part.index, part.bytes);
    lock.lock();
    receipts_[part.index] = std::move(receipt);
    if (++sent_ == part.count) bucket_.finish_upload(upload, receipts_);
  }

 private:
  Bucket& bucket_;
  std::string key_;
  std::mutex mutex_;
  std::optional<Bucket::Upload> upload_;
  std::vector<std::string> receipts_;
  std::size_t sent_ = 0;
};

}  // namespace

Catalog BucketTier::read_listing() {
  auto found = read_catalog(files(), address());
  move_passed_over(found, found.journal.passed_over);
  for (auto* group : {&found.history, &found.abandoned}) {
    for (auto& entry : *group) {
      entry.name = names::without_spare_mark(entry.name, entry.manifest.id);
      entry.tier = number_;
    }
  }
  return found;
}

void BucketTier::store(Catalog catalog) {
  const std::scoped_lock guard(catalog_mutex_);
  catalog_ = std::move(catalog);
}

Catalog BucketTier::catalog() {
  const std::scoped_lock guard(catalog_mutex_);
  return catalog_;
}

/// Runs `change`. If it throws, nobody knows which of its requests have arrived.
template <class Change>
void BucketTier::changing(const Change& change) {
  const std::scoped_lock guard(listing_mutex_);
  const bool before = std::exchange(needs_listing_, true);
  change();
  store(read_listing());
  needs_listing_ = before;
}

void BucketTier::refresh() {
  changing([&] { files_.refresh(); });
  const std::scoped_lock guard(listing_mutex_);
  needs_listing_ = false;
  const auto found = catalog();
  for (const auto* group : {&found.history, &found.abandoned}) {  // An undo may bring those back.
    for (const auto& entry : *group) known_ids_.insert(entry.manifest.id);
  }
}

void BucketTier::read_part(const Path& file, std::uint64_t offset, std::span<std::byte> out) {
  if (!out.empty()) bucket_->read(key_of(file), offset, out);
}

void BucketTier::prepare_to_write() {
  const std::scoped_lock guard(listing_mutex_);
  if (needs_listing_ || files_.has_changed(std::string(names::own_prefix))) check_for_other_jobs();
}

void BucketTier::check_for_other_jobs() {
  needs_listing_ = true;
  files_.refresh();
  auto found = read_listing();
  for (const auto& entry : found.history) {
    if (entry.problem || known_ids_.contains(entry.manifest.id)) continue;
    fail(ErrorCode::already_exists, entry.path, " has been uploaded by another job since this one ",
         "began. Give each run a mirror of its own, or restart to go on from there");
  }
  store(std::move(found));
  needs_listing_ = false;
}

Path BucketTier::stage(const Entry& entry, PublishMode /*mode*/) {
  const std::scoped_lock guard(listing_mutex_);
  needs_listing_ = true;  // Until it is published.
  known_ids_.insert(entry.manifest.id);
  const auto spare = names::with_spare_mark(entry.name, entry.manifest.id);
  for (const auto& folder : {entry.name, spare}) {
    if (!files_.objects_in(folder).empty()) continue;
    try {
      bucket_->write(cat(folder, '/', names::claim), bytes_of(claim_of(entry)), IfTaken::fail);
      return address() / folder;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::already_exists) throw;
    }
  }
  fail(ErrorCode::already_exists, address() / spare, " is taken");
}

std::unique_ptr<IncomingFile> BucketTier::receive(const Path& file) {
  return std::make_unique<IncomingObject>(*bucket_, key_of(file));
}

std::string BucketTier::read_note(const std::string& folder, std::string_view name) const {
  constexpr std::uint64_t longest = 1000;
  const auto key = cat(folder, '/', name);
  const auto objects = files_.objects_in(folder);
  const auto found = std::ranges::find(objects, key, &Bucket::Object::key);
  std::string text(found == objects.end() ? 0 : std::min(found->bytes, longest), '\0');
  if (!text.empty()) bucket_->read(key, 0, std::as_writable_bytes(std::span(text)));
  return text;
}

void BucketTier::publish(const Path& staged, Entry entry, PublishMode /*mode*/) {
  const std::scoped_lock guard(listing_mutex_);
  if (files_.has_changed(std::string(names::own_prefix))) check_for_other_jobs();
  needs_listing_ = true;
  const auto folder = key_of(staged);
  files_.refresh(folder + '/');
  auto missing = entry.checksums;
  for (const auto& object : files_.objects_in(folder))
    missing.erase(object.key.substr(folder.size() + 1));
  if (!missing.empty() || read_note(folder, names::claim) != claim_of(entry)) {
    fail(ErrorCode::io, "something else has removed objects from ", staged,
         " while it was being uploaded");
  }
  bucket_->write(cat(folder, '/', names::checksums), bytes_of(encode_checksums(entry.checksums)),
                 IfTaken::fail);
  // It is committed, whatever becomes of these requests.
  best_effort([&] {
    files_.refresh(folder + '/');
    files_.write_index("");
    store(read_listing());
    needs_listing_ = false;
  });
}

void BucketTier::remove(const History& entries) {
  if (entries.empty()) return;
  changing([&] {
    for (const auto& entry : entries) {
      const auto folder = key_of(entry.path);
      bucket_->remove(std::array{cat(folder, '/', names::checksums)});  // Now it is not listed.
      remove_folder(folder);
    }
  });
}

/// The claim goes last, so that whatever a failure leaves is cleared later.
void BucketTier::remove_folder(const std::string& folder) {
  const auto claim = cat(folder, '/', names::claim);
  std::vector<std::string> keys;
  for (auto& object : files_.objects_in(folder)) {
    const bool is_own_mark =
        closed_.contains(folder) && object.key == cat(folder, '/', names::checksums);
    if (object.key != claim && !is_own_mark) keys.push_back(std::move(object.key));
  }
  bucket_->remove(keys);
  bucket_->remove(std::span(&claim, 1));
  closed_.contains(folder) ? files_.refresh(folder + '/') : files_.forget(folder);
}

Path BucketTier::add_export(Tier& source, const Entry& entry) {
  const std::scoped_lock guard(listing_mutex_);
  for (const auto& name : {entry.name, names::with_spare_mark(entry.name, entry.manifest.id)}) {
    const auto folder = cat(names::exports, '/', name);
    files_.refresh(folder + '/');
    if (const auto held = read_entry(files(), address() / folder)) {
      if (held->manifest.id == entry.manifest.id) return {};
      continue;
    }
    // The flag hides the folder from readers until SHA256SUMS is there.
    const auto flag = cat(folder, '/', names::unfinished);
    if (!files_.objects_in(folder).empty()) {
      abort_uploads_into(folder);
      remove_folder(folder);
    }
    bucket_->write(flag, {}, IfTaken::overwrite);
    copy_files(files_to_copy(entry), source, entry.path, *this, address() / folder);
    bucket_->write(cat(folder, '/', names::checksums), bytes_of(encode_checksums(entry.checksums)),
                   IfTaken::fail);
    bucket_->remove(std::span(&flag, 1));
    return address() / folder;
  }
  fail(ErrorCode::already_exists, address() / names::exports / entry.name, " is taken");
}

void BucketTier::close_unfinished() {
  if (const std::scoped_lock guard(listing_mutex_); files_.unfinished().empty()) return;
  changing([&] {
    for (const auto& folder : files_.unfinished()) {
      if (folder.empty() || files_.is_closed(folder) || read_note(folder, names::claim).empty())
        continue;
      try {
        bucket_->write(cat(folder, '/', names::checksums), bytes_of(names::closed_mark),
                       IfTaken::fail);
        closed_.insert(folder);
      } catch (const Error& error) {
        if (error.code() != ErrorCode::already_exists) throw;  // Else it has just been committed.
      }
    }
  });
  refresh();
}

/// A role may lack the right to list uploads. The bucket's lifecycle rule must then end them.
void BucketTier::abort_uploads_into(const std::string& folder) try {
  for (const auto& upload : bucket_->list_uploads()) {
    if (upload.key.starts_with(folder + '/')) bucket_->abort_upload(upload);
  }
} catch (const Error& error) {
  if (is_transient(error)) throw;
}

void BucketTier::remove_unpublished(const std::set<std::string>& run_ids) {
  const std::scoped_lock guard(listing_mutex_);
  for (const auto& folder : std::set(files_.unfinished())) {
    if (folder.empty() || (closed_.contains(folder) && files_.objects_in(folder).size() == 1))
      continue;
    if (files_.is_closed(folder)) {
      if (read_note(folder, names::checksums) != names::closed_mark) continue;
    } else if (const auto claim = read_note(folder, names::claim);
               claim.empty() ||
               !(run_ids.empty() || run_ids.contains(claim.substr(0, claim.find(' '))))) {
      continue;
    }
    abort_uploads_into(folder);
    files_.refresh(folder + '/');  // Its job may have gone on since the listing.
    if (files_.unfinished().contains(folder)) remove_folder(folder);
  }
}

void BucketTier::write_journal(Journal journal) {
  changing([&] {
    bucket_->write(std::string(names::journal), bytes_of(encode_journal(journal)),
                   IfTaken::overwrite);
    files_.refresh(std::string(names::own_prefix));
  });
}

void BucketTier::mark_final(const std::string& id) {
  if (id != final_id()) changing([&] { files_.write_index(id); });
  if (const std::scoped_lock guard(listing_mutex_); id.empty() || closed_.empty()) return;
  changing([&] {
    for (const auto& folder : std::exchange(closed_, {})) remove_folder(folder);
  });
}

}  // namespace stepkeep
