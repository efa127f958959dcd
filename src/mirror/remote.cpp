#include "mirror/remote.hpp"

#include <algorithm>

#include "fail.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

std::string claim_of(const Entry& entry) {
  return cat(entry.manifest.run_id, ' ', entry.manifest.id, '\n');
}

}  // namespace

Catalog Remote::look() {
  files_.refresh();
  has_tidied_ = false;
  return files_.catalog();
}

std::string Remote::claim(const Entry& entry) {
  const auto spare = names::with_spare_mark(entry.name, entry.manifest.id);
  for (const auto& folder : {entry.name, spare}) {
    if (!files_.objects_in(folder).empty()) continue;
    try {
      bucket_.write(cat(folder, '/', names::claim), bytes_of(claim_of(entry)), IfTaken::fail);
      return folder;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::already_exists) throw;
    }
  }
  fail(ErrorCode::already_exists, address_ / spare, " is taken");
}

std::string Remote::read_claim(const std::string& folder) const {
  constexpr std::uint64_t longest = 1000;
  const auto key = cat(folder, '/', names::claim);
  const auto objects = files_.objects_in(folder);
  const auto found = std::ranges::find(objects, key, &Bucket::Object::key);
  std::string text(found == objects.end() ? 0 : std::min(found->bytes, longest), '\0');
  if (!text.empty()) bucket_.read(key, 0, std::as_writable_bytes(std::span(text)));
  return text;
}

void Remote::commit(const Entry& entry, const std::string& folder) {
  auto missing = entry.checksums;
  for (const auto& object : files_.objects_in(folder)) {
    missing.erase(object.key.substr(folder.size() + 1));
  }
  if (!missing.empty() || read_claim(folder) != claim_of(entry)) {
    fail(ErrorCode::io, "something else has removed objects from ", address_ / folder,
         " while it was being uploaded");
  }
  bucket_.write(cat(folder, '/', names::checksums), bytes_of(encode_checksums(entry.checksums)),
                IfTaken::fail);
}

void Remote::write_journal(const Journal& journal) {
  has_tidied_ = true;
  bucket_.write(std::string(names::journal), bytes_of(encode_journal(journal)), IfTaken::overwrite);
}

void Remote::remove(const Entry& entry) {
  has_tidied_ = true;
  const auto folder = entry.path.filename().native();
  bucket_.remove(std::array{cat(folder, '/', names::checksums)});  // From here on it is not listed.
  remove_folder(folder);
}

/// The claim goes last, so that whatever a failure leaves is cleared later.
void Remote::remove_folder(const std::string& folder) {
  const auto claim = cat(folder, '/', names::claim);
  std::vector<std::string> keys;
  for (auto& object : files_.objects_in(folder)) {
    if (object.key != claim) keys.push_back(std::move(object.key));
  }
  bucket_.remove(keys);
  bucket_.remove(std::span(&claim, 1));
}

void Remote::clear_unfinished(const std::function<bool(const std::string&)>& is_abandoned) {
  for (const auto& folder : files_.unfinished()) {
    if (folder.empty()) continue;
    const auto claim = read_claim(folder);
    if (claim.empty() || !is_abandoned(claim.substr(0, claim.find(' ')))) continue;
    has_tidied_ = true;
    for (const auto& upload : bucket_.list_uploads()) {
      if (upload.key.starts_with(folder + '/')) bucket_.abort_upload(upload);
    }
    remove_folder(folder);
  }
}

}  // namespace stepkeep
