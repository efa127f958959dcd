#include "store/bucket/bucket_listing.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "format/checksums.hpp"
#include "format/journal.hpp"
#include "format/json.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "io/disk.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t requests_at_once = 16;

std::string as_prefix(const std::string& folder) { return folder.empty() ? "" : folder + '/'; }

/// Empty for an object at the top.
std::string folder_of(const std::string& key) {
  const auto slash = key.find('/');
  return slash == std::string::npos ? "" : key.substr(0, slash);
}

}  // namespace

std::ranges::subrange<BucketListing::Objects::const_iterator> BucketListing::Known::starting_with(
    const std::string& prefix) const {
  const auto first = objects.lower_bound(prefix);
  return {first, std::find_if(first, objects.end(),
                              [&](const auto& each) { return !each.first.starts_with(prefix); })};
}

const BucketListing::Listed* BucketListing::Known::find(const std::string& folder,
                                                        std::string_view file) const {
  const auto found = objects.find(cat(as_prefix(folder), file));
  return found != objects.end() ? &found->second : nullptr;
}

std::set<std::string> BucketListing::Known::folders() const {
  std::set<std::string> names;
  for (const auto& [key, listed] : objects) names.insert(folder_of(key));
  return names;
}

/// SHA256SUMS commits only in format 1, which has a claim of its own.
std::string_view BucketListing::Known::commit_file(const std::string& folder) const {
  const auto has = [&](std::string_view file) { return find(folder, file) != nullptr; };
  const bool is_format_1 =
      has(names::format_1_claim) ||
      (has(names::sha256_sums) && !has(names::claim) && !has(names::checksums));
  return is_format_1 ? names::sha256_sums : names::checksums;
}

std::string BucketListing::commit_key(const std::string& folder) const {
  return cat(folder, '/', known_.lock()->commit_file(folder));
}

bool BucketListing::Known::is_closed(const std::string& folder) const {
  const auto* checksums = find_commit(folder);
  return checksums != nullptr && checksums->object.bytes == names::closed_mark.size();
}

/// Without a claim, a folder that lacks its commit file is a damaged checkpoint.
bool BucketListing::Known::is_unfinished(const std::string& folder) const {
  if (find_commit(folder) != nullptr) return is_closed(folder);
  if (find(folder, names::claim) != nullptr) return true;
  // In format 1, only the index shows that it was once committed.
  const auto* manifest = find(folder, names::manifest);
  return find(folder, names::format_1_claim) != nullptr &&
         (manifest == nullptr || manifest->contents.empty());
}

bool BucketListing::Known::is_verified(const std::string& folder) const {
  const auto* manifest = find(folder, names::manifest);
  const auto* checksums = find_commit(folder);
  return manifest != nullptr && checksums != nullptr &&
         vouches_for(checksums->contents, names::manifest, manifest->contents);
}

std::set<std::string> BucketListing::unfinished() const {
  const auto known = known_.lock();
  auto folders = known->hidden;
  std::erase_if(folders,
                [&](const auto& name) { return name.empty() || !known->is_unfinished(name); });
  return folders;
}

std::set<std::string> BucketListing::committed_with(std::string_view file) const {
  const auto known = known_.lock();
  auto folders = known->folders();
  std::erase_if(folders, [&](const std::string& name) {
    return name.empty() || known->hidden.contains(name) || known->find(name, file) == nullptr;
  });
  return folders;
}

std::vector<Bucket::Object> BucketListing::list(const std::string& prefix) {
  const auto known = known_.lock();
  std::vector<Object> visible;
  if (known->hidden.contains("")) return visible;
  for (const auto& [key, listed] : known->starting_with(prefix)) {
    if (!known->hidden.contains(folder_of(key))) visible.push_back(listed.object);
  }
  return visible;
}

void BucketListing::read(const std::string& key, std::uint64_t offset, std::span<std::byte> out) {
  if (const auto known = known_.lock(); known->objects.contains(key)) {
    const auto& contents = known->objects.at(key).contents;
    if (offset + out.size() <= contents.size()) {
      contents.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
      return;
    }
  }
  bucket_.read(key, offset, out);
}

std::vector<Bucket::Object> BucketListing::objects_in(const std::string& folder) const {
  const auto known = known_.lock();
  std::vector<Object> objects;
  for (const auto& [key, listed] : known->starting_with(as_prefix(folder)))
    objects.push_back(listed.object);
  return objects;
}

void BucketListing::refresh(const std::string& prefix) {
  const auto known = known_.lock();
  relist(*known, prefix);
  if (prefix.empty()) read_index(*known);
  read_small_files(*known);
  const auto journal = known->objects.find(std::string(names::journal));
  if (journal == known->objects.end() || !journal->second.contents.empty()) return;
  try {
    auto text = fetch(journal->second.object);
    parse_journal(text, names::journal);
    journal->second.contents = std::move(text);
  } catch (const Error& error) {
    if (!is_damage(error.code()) && !is_absent(error)) throw;
    relist(*known, prefix);  // A live run may have rewritten it, at another size than was listed.
  }
}

bool BucketListing::has_changed(const std::string& prefix) {
  const auto is_same = [](const Object& now, const auto& before) {
    return now.key == before.first && now.version == before.second.object.version;
  };
  const auto objects = bucket_.list(prefix);
  return !std::ranges::equal(objects, known_.lock()->starting_with(prefix), is_same);
}

void BucketListing::forget(const std::string& folder) {
  const auto known = known_.lock();
  const auto gone = known->starting_with(as_prefix(folder));
  known->objects.erase(gone.begin(), gone.end());
  known->hidden.erase(folder);
}

void BucketListing::write_index(const std::string& final_id) {
  boost::json::object files;
  std::size_t bytes = 0;
  for (const auto known = known_.lock(); const auto& [key, listed] : known->objects) {
    if (listed.contents.empty() || key == names::journal || !is_utf8(listed.contents)) continue;
    // The manifest of a folder that has lost its commit file stays, as the proof of that commit.
    const auto folder = folder_of(key);
    if (known->find_commit(folder) != nullptr && !known->is_verified(folder)) continue;
    bytes += listed.contents.size();
    if (bytes > limits::text_bytes / 4) break;
    files[key] = {listed.object.version, listed.contents};
  }
  const auto json = dump_json({{"id", names::random_id()}, {"final", final_id}, {"files", files}});
  const auto text = sha256(json) + json;
  bucket_.write(std::string(names::bucket_index), std::as_bytes(std::span(text)),
                IfTaken::overwrite);
  refresh(std::string(names::own_prefix));
  known_.lock()->final_id = final_id;
}

std::string BucketListing::fetch(const Object& object) {
  if (object.bytes > limits::text_bytes) fail(ErrorCode::malformed, object.key, " is too long");
  std::string text(object.bytes, '\0');
  if (!text.empty()) bucket_.read(object.key, 0, std::as_writable_bytes(std::span(text)));
  return text;
}

/// Nothing vouches for a commit file, so a download counts once the next one agrees with it.
std::string BucketListing::fetch_until_steady(const Object& object) {
  constexpr int most_tries = 5;
  auto text = fetch(object);
  for (int tries = 1; tries < most_tries; ++tries) {
    const auto before = std::exchange(text, fetch(object));
    if (before == text) return text;
  }
  fail(ErrorCode::io, "each download of ", object.key, " brings other bytes");
}

void BucketListing::relist(Known& known, const std::string& prefix) {
  Objects now;
  for (auto& object : bucket_.list(prefix)) {
    auto& listed = now[object.key];
    const auto before = known.objects.find(object.key);
    if (before != known.objects.end() && before->second.object.version == object.version) {
      listed.contents = before->second.contents;
    }
    listed.object = std::move(object);
  }
  const auto old = known.starting_with(prefix);
  known.objects.erase(old.begin(), old.end());
  known.objects.merge(now);
}

/// The index is only a cache. What it lacks, or has in another version, is read from its own
/// object.
void BucketListing::read_index(Known& known) try {
  const auto found = known.objects.find(std::string(names::bucket_index));
  if (found == known.objects.end() || found->second.object.version == known.index_version) return;
  const auto text = fetch(found->second.object);
  const auto json = text.substr(std::min(text.find('{'), text.size()));
  if (!text.starts_with(sha256(json))) return;
  const auto document = parse_json(json, names::bucket_index);
  const JsonReader index(document, names::bucket_index);
  for (auto& [key, listed] : known.objects) {
    const auto copy = index["files"][key];
    if (copy.is_null() || copy.elements().size() != 2 ||
        copy.elements()[0].string() != listed.object.version)
      continue;
    listed.contents = copy.elements()[1].string();
  }
  for (auto& [key, listed] : known.objects) {  // An earlier release may have stored a bad download.
    const auto folder = folder_of(key);
    if (!listed.contents.empty() && key != names::journal && known.find_commit(folder) != nullptr &&
        !known.is_verified(folder))
      listed.contents.clear();
  }
  known.final_id = index["final"].string();
  known.index_version = found->second.object.version;
} catch (const Error& error) {
  if (!is_damage(error.code()) && !is_absent(error)) throw;
}

/// Reads the manifests and commit files that are new, and finds the folders to hide.
void BucketListing::read_small_files(Known& known) {
  known.hidden.clear();
  std::vector<Listed*> unread;
  for (const auto& folder : known.folders()) {
    // A part can land after its folder has been cleared, and the claim with it.
    const bool is_stray = !folder.empty() && known.find(folder, names::manifest) != nullptr &&
                          std::ranges::distance(known.starting_with(as_prefix(folder))) == 1;
    if (is_stray || known.is_unfinished(folder)) known.hidden.insert(folder);
    if (known.hidden.contains(folder) || known.find_commit(folder) == nullptr) continue;
    for (const auto file : {names::manifest, known.commit_file(folder)}) {
      const auto found = known.objects.find(cat(as_prefix(folder), file));
      if (found == known.objects.end()) continue;
      auto& listed = found->second;
      if (listed.contents.size() < listed.object.bytes &&
          listed.object.bytes <= limits::typed_bytes)
        unread.push_back(&listed);
    }
  }
  parallel_for(unread.size(), requests_at_once, [&](std::size_t index) {
    try {
      unread[index]->contents = fetch_until_steady(unread[index]->object);
    } catch (const Error& error) {
      if (!is_absent(error)) throw;  // Pruned since it was listed.
    }
  });
}

}  // namespace stepkeep
