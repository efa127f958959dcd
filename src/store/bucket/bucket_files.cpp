#include "store/bucket/bucket_files.hpp"

#include <algorithm>
#include <mutex>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "format/json.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "io/object_file.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t requests_at_once = 16;

std::string as_prefix(const std::string& folder) { return folder.empty() ? "" : folder + '/'; }

}  // namespace

void BucketFiles::refuse() {
  throw std::system_error(std::make_error_code(std::errc::read_only_file_system));
}

std::ranges::subrange<BucketFiles::Listing::const_iterator> BucketFiles::starting_with(
    const std::string& prefix) const {
  const auto first = listed_.lower_bound(prefix);
  return {first, std::find_if(first, listed_.end(),
                              [&](const auto& each) { return !each.first.starts_with(prefix); })};
}

void BucketFiles::refresh(const std::string& prefix) {
  const std::scoped_lock guard(mutex_);
  relist(prefix);
  if (prefix.empty()) read_index();
  read_small_files();
  const auto journal = listed_.find(std::string(names::journal));
  if (journal == listed_.end() || !journal->second.contents.empty()) return;
  try {
    auto text = Disk(*this).read_text(address_ / names::journal, limits::text_bytes);
    parse_journal(text, names::journal);
    journal->second.contents = std::move(text);
  } catch (const Error& error) {
    if (!is_damage(error.code()) && !is_absent(error)) throw;
    relist(prefix);  // A live run may have rewritten it, at another size than was listed.
  }
}

void BucketFiles::relist(const std::string& prefix) {
  Listing now;
  for (auto& object : bucket_.list(prefix)) {
    auto& listed = now[object.key];
    const auto known = listed_.find(object.key);
    if (known != listed_.end() && known->second.object.version == object.version) {
      listed.contents = known->second.contents;
    }
    listed.object = std::move(object);
  }
  const auto old = starting_with(prefix);
  listed_.erase(old.begin(), old.end());
  listed_.merge(now);
}

bool BucketFiles::has_changed(const std::string& prefix) {
  const auto is_same = [](const Bucket::Object& now, const auto& known) {
    return now.key == known.first && now.version == known.second.object.version;
  };
  return !std::ranges::equal(bucket_.list(prefix), starting_with(prefix), is_same);
}

void BucketFiles::forget(const std::string& folder) {
  const auto objects = starting_with(as_prefix(folder));
  listed_.erase(objects.begin(), objects.end());
  unfinished_.erase(folder);
}

void BucketFiles::write_index(const std::string& final_id) {
  boost::json::object files;
  std::size_t bytes = 0;
  for (const auto& [key, listed] : listed_) {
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
  final_id_ = final_id;
}

/// The index is only a cache. What it lacks, or has in another version, is read from its own
/// object.
void BucketFiles::read_index() try {
  const auto listed = listed_.find(std::string(names::bucket_index));
  if (listed == listed_.end() || listed->second.object.version == index_version_) return;
  const auto text = Disk(*this).read_text(address_ / names::bucket_index, limits::text_bytes);
  const auto json = text.substr(std::min(text.find('{'), text.size()));
  if (!text.starts_with(sha256(json))) return;
  const auto document = parse_json(json, names::bucket_index);
  const JsonReader index(document, names::bucket_index);
  for (auto& [key, known] : listed_) {
    const auto copy = index["files"][key];
    if (copy.is_null() || copy.elements().size() != 2 ||
        copy.elements()[0].string() != known.object.version)
      continue;
    known.contents = copy.elements()[1].string();
  }
  final_id_ = index["final"].string();
  index_version_ = listed->second.object.version;
} catch (const Error& error) {
  if (!is_damage(error.code()) && !is_absent(error)) throw;
}

/// Reads the manifests and SHA256SUMS that are new, and finds the folders that lack the latter.
void BucketFiles::read_small_files() {
  unfinished_.clear();
  std::vector<Listed*> unread;
  for (auto& [key, listed] : listed_) {
    const auto slash = key.find('/');
    const auto folder = slash == std::string::npos ? "" : key.substr(0, slash);
    const auto file = std::string_view(key).substr(as_prefix(folder).size());
    if (is_closed(folder)) {
      unfinished_.insert(folder);
    } else if (!listed_.contains(cat(as_prefix(folder), names::checksums))) {
      // A part can land after another job has cleared its folder, and the claim with it.
      if (file == names::claim || (file == names::manifest && !folder.empty()))
        unfinished_.insert(folder);
    } else if ((file == names::manifest || file == names::checksums) &&
               listed.contents.size() < listed.object.bytes &&
               listed.object.bytes <= limits::typed_bytes) {
      unread.push_back(&listed);
    }
  }
  parallel_for(unread.size(), requests_at_once, [&](std::size_t index) {
    auto& [object, contents] = *unread[index];
    std::string text(object.bytes, '\0');
    try {
      bucket_.read(object.key, 0, std::as_writable_bytes(std::span(text)));
      contents = std::move(text);
    } catch (const Error& error) {
      if (!is_absent(error)) throw;  // Pruned since it was listed.
    }
  });
}

bool BucketFiles::is_closed(const std::string& folder) const {
  const auto checksums = listed_.find(cat(as_prefix(folder), names::checksums));
  return checksums != listed_.end() && checksums->second.object.bytes == names::closed_mark.size();
}

std::vector<Bucket::Object> BucketFiles::objects_in(const std::string& folder) const {
  std::vector<Bucket::Object> objects;
  for (const auto& [key, listed] : starting_with(as_prefix(folder)))
    objects.push_back(listed.object);
  return objects;
}

std::string BucketFiles::key_of(const Path& path) const {
  const auto& text = path.native();
  if (path == address_) return "";
  if (!text.starts_with(as_prefix(address_))) {
    throw std::system_error(std::make_error_code(std::errc::no_such_file_or_directory));
  }
  return text.substr(address_.native().size() + 1);
}

bool BucketFiles::is_hidden(const std::string& key) const {
  return unfinished_.contains("") || unfinished_.contains(key.substr(0, key.find('/')));
}

std::unique_ptr<File> BucketFiles::open(const Path& path) {
  const std::scoped_lock guard(mutex_);
  const auto found = listed_.find(key_of(path));
  if (found == listed_.end() || is_hidden(found->first)) {
    throw std::system_error(std::make_error_code(std::errc::no_such_file_or_directory));
  }
  return open_object(bucket_, found->second.object, found->second.contents);
}

FileKind BucketFiles::kind(const Path& path, Links /*links*/) {
  const std::scoped_lock guard(mutex_);
  if (path == address_) return FileKind::folder;
  if (!path.native().starts_with(as_prefix(address_))) return FileKind::absent;
  const auto key = key_of(path);
  if (is_hidden(key)) return FileKind::absent;
  const auto inside = listed_.lower_bound(as_prefix(key));
  if (inside != listed_.end() && inside->first.starts_with(as_prefix(key))) return FileKind::folder;
  return listed_.contains(key) ? FileKind::file : FileKind::absent;
}

std::vector<std::string> BucketFiles::list(const Path& folder) {
  const std::scoped_lock guard(mutex_);
  const auto parent = key_of(folder);
  std::set<std::string> children;
  for (const auto& object : objects_in(parent)) {
    const auto rest = object.key.substr(as_prefix(parent).size());
    const auto child = rest.substr(0, rest.find('/'));
    if (!child.empty() && !is_hidden(object.key)) children.insert(child);
  }
  return {children.begin(), children.end()};
}

}  // namespace stepkeep
