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

}  // namespace

std::ranges::subrange<BucketListing::Objects::const_iterator> BucketListing::Known::starting_with(
    const std::string& prefix) const {
  const auto first = objects.lower_bound(prefix);
  return {first, std::find_if(first, objects.end(),
                              [&](const auto& each) { return !each.first.starts_with(prefix); })};
}

bool BucketListing::Known::is_closed(const std::string& folder) const {
  const auto checksums = objects.find(cat(as_prefix(folder), names::checksums));
  return checksums != objects.end() && checksums->second.object.bytes == names::closed_mark.size();
}

std::vector<Bucket::Object> BucketListing::list(const std::string& prefix) {
  const auto known = known_.lock();
  std::vector<Object> visible;
  if (known->unfinished.contains("")) return visible;
  for (const auto& [key, listed] : known->starting_with(prefix)) {
    if (!known->unfinished.contains(key.substr(0, key.find('/')))) visible.push_back(listed.object);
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
  known->unfinished.erase(folder);
}

void BucketListing::write_index(const std::string& final_id) {
  boost::json::object files;
  std::size_t bytes = 0;
  for (const auto known = known_.lock(); const auto& [key, listed] : known->objects) {
    if (listed.contents.empty() || key == names::journal || !is_utf8(listed.contents)) continue;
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
  known.final_id = index["final"].string();
  known.index_version = found->second.object.version;
} catch (const Error& error) {
  if (!is_damage(error.code()) && !is_absent(error)) throw;
}

/// Reads the manifests and SHA256SUMS that are new, and finds the folders that lack the latter.
void BucketListing::read_small_files(Known& known) {
  known.unfinished.clear();
  std::vector<Listed*> unread;
  for (auto& [key, listed] : known.objects) {
    const auto slash = key.find('/');
    const auto folder = slash == std::string::npos ? "" : key.substr(0, slash);
    const auto file = std::string_view(key).substr(as_prefix(folder).size());
    if (known.is_closed(folder)) {
      known.unfinished.insert(folder);
    } else if (!known.objects.contains(cat(as_prefix(folder), names::checksums))) {
      // A part can land after another job has cleared its folder, and the claim with it.
      if (file == names::claim || (file == names::manifest && !folder.empty()))
        known.unfinished.insert(folder);
    } else if ((file == names::manifest || file == names::checksums) &&
               listed.contents.size() < listed.object.bytes &&
               listed.object.bytes <= limits::typed_bytes) {
      unread.push_back(&listed);
    }
  }
  parallel_for(unread.size(), requests_at_once, [&](std::size_t index) {
    try {
      unread[index]->contents = fetch(unread[index]->object);
    } catch (const Error& error) {
      if (!is_absent(error)) throw;  // Pruned since it was listed.
    }
  });
}

}  // namespace stepkeep
