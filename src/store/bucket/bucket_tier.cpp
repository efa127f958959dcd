#include "store/bucket/bucket_tier.hpp"

#include <algorithm>

#include "format/limits.hpp"
#include "format/names.hpp"
#include "io/conditional_writes.hpp"
#include "store/copy_files.hpp"

namespace stepkeep {
namespace {

std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

std::string claim_of(const Entry& entry) {
  return cat(entry.manifest.run_id, ' ', entry.manifest.id, '\n');
}

/// A copy of a checkpoint in format 1 is claimed as in that format, and keeps its claim.
std::string claim_key(const std::string& folder, const Entry& entry) {
  return cat(folder, '/', entry.manifest.version > 1 ? names::claim : names::format_1_claim);
}

}  // namespace

Catalog BucketTier::read_listing() {
  auto found = read_catalog(files(), address());
  for (auto* group : {&found.history, &found.abandoned}) {
    for (auto& entry : *group) entry.tier = number_;
  }
  return found;
}

/// Runs `change`. If it throws, nobody knows which of its requests have arrived.
template <class Change>
void BucketTier::changing(Changes& changes, const Change& change) {
  const bool before = std::exchange(changes.needs_listing, true);
  change();
  catalog_.set(read_listing());
  changes.needs_listing = before;
}

void BucketTier::refresh(Changes& changes) {
  changing(changes, [&] { listing_.refresh(); });
  changes.needs_listing = false;
}

std::string BucketTier::revision() {
  std::string versions;
  for (const auto& object : bucket_.list(std::string(names::own_prefix)))
    versions += cat(object.key, ' ', object.version, '\n');
  return versions;
}

Ownership::Place BucketTier::place() {
  return {Disk(unlisted_files_), address(), [this](bool on) { set_cancelled(on); }};
}

void BucketTier::require_fit() { require_conditional_writes(bucket_, address()); }

void BucketTier::take_over() {
  refresh();
  close_unfinished();
  // A release that knows only format 1 stops at this file.
  const auto journal = catalog().journal;
  if (files().try_read_text(address() / names::journal, limits::text_bytes) !=
      encode_journal(journal))
    write_journal(journal);
}

void BucketTier::prepare_to_write() {
  const auto changes = changes_.lock();
  fence_();
  if (changes->needs_listing || listing_.has_changed(std::string(names::own_prefix)))
    refresh(*changes);
}

Path BucketTier::stage(const Entry& entry) {
  constexpr int most_refusals = 8;
  const auto changes = changes_.lock();
  changes->needs_listing = true;  // Until it is published.
  for (int taken = 0, refusals = 0;; ++taken) {
    const auto folder = names::with_spare_mark(entry.name, entry.manifest.id, taken);
    if (!listing_.objects_in(folder).empty()) continue;
    try {
      bucket_.write(claim_key(folder, entry), bytes_of(claim_of(entry)), IfTaken::fail);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::already_exists || ++refusals == most_refusals) throw;
      continue;
    }
    fence_();
    return address() / folder;
  }
}

std::string BucketTier::read_note(const std::string& key) {
  constexpr std::uint64_t longest = 1000;
  const auto objects = listing_.objects_in(key.substr(0, key.rfind('/')));
  const auto found = std::ranges::find(objects, key, &Bucket::Object::key);
  std::string text(found == objects.end() ? 0 : std::min(found->bytes, longest), '\0');
  if (!text.empty()) bucket_.read(key, 0, std::as_writable_bytes(std::span(text)));
  return text;
}

void BucketTier::publish(const Path& staged, const Entry& entry) {
  const auto changes = changes_.lock();
  const bool has_news = listing_.has_changed(std::string(names::own_prefix));
  const auto folder = key_of(staged);
  listing_.refresh(has_news ? "" : folder + '/');
  fence_();
  auto missing = entry.checksums;
  for (const auto& object : listing_.objects_in(folder))
    missing.erase(object.key.substr(folder.size() + 1));
  if (!missing.empty() || read_note(claim_key(folder, entry)) != claim_of(entry)) {
    fail(ErrorCode::io, "something else has removed objects from ", staged,
         " while it was being uploaded");
  }
  try {
    bucket_.write(cat(folder, '/', list_file(entry.checksums)),
                  bytes_of(encode_checksums(entry.checksums)), IfTaken::fail);
  } catch (const Error& error) {
    if (!is_transient(error)) fence_();  // A new owner has closed the folder.
    throw;
  }
  // It is committed, whatever becomes of these requests.
  best_effort([&] { bucket_.remove(std::array{cat(folder, '/', names::claim)}); });
  best_effort([&] {
    listing_.refresh(folder + '/');
    listing_.write_index("");
    catalog_.set(read_listing());
    changes->needs_listing = false;
  });
}

void BucketTier::remove(const History& entries) {
  if (entries.empty()) return;
  const auto changes = changes_.lock();
  changing(*changes, [&] {
    for (const auto& entry : entries) {
      const auto folder = key_of(entry.path);
      fence_();
      // A full store must still be pruned. Without the claim, a failure leaves a damaged folder.
      try {
        bucket_.write(cat(folder, '/', names::claim), bytes_of(claim_of(entry)),
                      IfTaken::overwrite);
      } catch (const Error& error) {
        if (is_transient(error)) throw;
      }
      bucket_.remove(std::array{listing_.commit_key(folder)});  // Now it is not listed.
      remove_folder(*changes, folder);
    }
  });
}

bool BucketTier::shed(const Shedding& plan) {
  const auto changes = changes_.lock();
  if (!is_still_there(files(), plan.entry)) return false;
  changing(*changes, [&] {
    stepkeep::shed(Disk(unlisted_files_), plan, fence_);
    listing_.refresh(key_of(plan.entry.path) + '/');
    listing_.write_index(final_id());
  });
  return true;
}

/// The claim goes last, so that whatever a failure leaves is cleared later.
void BucketTier::remove_folder(const Changes& changes, const std::string& folder) {
  const auto claim = cat(folder, '/', names::claim);
  std::vector<std::string> keys;
  for (auto& object : listing_.objects_in(folder)) {
    const bool is_own_mark =
        changes.closed.contains(folder) && object.key == listing_.commit_key(folder);
    if (object.key != claim && !is_own_mark) keys.push_back(std::move(object.key));
  }
  bucket_.remove(keys);
  bucket_.remove(std::span(&claim, 1));
  changes.closed.contains(folder) ? listing_.refresh(folder + '/') : listing_.forget(folder);
}

Path BucketTier::add_export(Disk source, const Entry& entry) {
  const auto changes = changes_.lock();
  for (int taken = 0;; ++taken) {
    const auto folder =
        cat(names::exports, '/', names::with_spare_mark(entry.name, entry.manifest.id, taken));
    listing_.refresh(folder + '/');
    if (const auto held = read_entry(files(), address() / folder)) {
      if (held->manifest.id == entry.manifest.id) return {};
      continue;
    }
    fence_();
    // The flag hides the folder from readers until its commit file is there.
    const auto flag = cat(folder, '/', names::unfinished);
    if (!listing_.objects_in(folder).empty()) {
      abort_uploads_into(folder);
      remove_folder(*changes, folder);
    }
    bucket_.write(flag, {}, IfTaken::overwrite);
    copy_files(files_to_copy(entry), source, entry.path, files(), address() / folder);
    bucket_.write(cat(folder, '/', list_file(entry.checksums)),
                  bytes_of(encode_checksums(entry.checksums)), IfTaken::fail);
    bucket_.remove(std::span(&flag, 1));
    return address() / folder;
  }
}

void BucketTier::close_unfinished() {
  const auto changes = changes_.lock();
  if (listing_.unfinished().empty()) return;
  changing(*changes, [&] {
    for (const auto& folder : listing_.unfinished()) {
      if (listing_.is_closed(folder)) continue;
      fence_();
      try {
        bucket_.write(listing_.commit_key(folder), bytes_of(names::closed_mark), IfTaken::fail);
        changes->closed.insert(folder);
      } catch (const Error& error) {
        if (error.code() != ErrorCode::already_exists) throw;  // Else it has just been committed.
      }
    }
  });
  refresh(*changes);
}

/// A role may lack the right to list uploads. The bucket's lifecycle rule must then end them.
void BucketTier::abort_uploads_into(const std::string& folder) try {
  for (const auto& upload : bucket_.list_uploads()) {
    if (upload.key.starts_with(folder + '/')) bucket_.abort_upload(upload);
  }
} catch (const Error& error) {
  if (is_transient(error)) throw;
}

void BucketTier::remove_unpublished() {
  const auto changes = changes_.lock();
  for (const auto& folder : listing_.unfinished()) {
    if (changes->closed.contains(folder) && listing_.objects_in(folder).size() == 1) continue;
    if (listing_.is_closed(folder) && read_note(listing_.commit_key(folder)) != names::closed_mark)
      continue;
    fence_();
    abort_uploads_into(folder);
    listing_.refresh(folder + '/');  // Its job may have gone on since the listing.
    if (listing_.unfinished().contains(folder)) remove_folder(*changes, folder);
  }
  for (const auto& folder : listing_.committed_with(names::shedding)) {
    changing(*changes, [&] {
      settle_shedding(Disk(unlisted_files_), address() / folder, false, fence_);
      listing_.refresh(folder + '/');
    });
  }
  for (const auto& folder : listing_.committed_with(names::claim)) {
    fence_();
    bucket_.remove(std::array{cat(folder, '/', names::claim)});
    listing_.refresh(folder + '/');
  }
}

void BucketTier::write_journal(Journal journal) {
  journal.returning.clear();  // Nothing here has been moved.
  const auto changes = changes_.lock();
  fence_();
  changing(*changes, [&] {
    bucket_.write(std::string(names::journal), bytes_of(encode_journal(journal)),
                  IfTaken::overwrite);
    listing_.refresh(std::string(names::own_prefix));
  });
}

void BucketTier::write_pointer(const std::string& name, std::string_view text) {
  fence_();
  bucket_.write(name, bytes_of(text), IfTaken::overwrite);
}

void BucketTier::mark_final(const std::string& id) {
  const auto changes = changes_.lock();
  const bool clears_marks = !id.empty() && !changes->closed.empty();
  if (id == final_id() && !clears_marks) return;
  fence_();
  changing(*changes, [&] {
    listing_.write_index(id);
    if (!clears_marks) return;
    for (const auto& folder : std::exchange(changes->closed, {})) remove_folder(*changes, folder);
  });
}

}  // namespace stepkeep
