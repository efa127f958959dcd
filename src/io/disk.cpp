#include "io/disk.hpp"

#include <algorithm>
#include <system_error>
#include <thread>
#include <tuple>

#include "base/clock.hpp"
#include "base/fail.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "io/lazy_file.hpp"

namespace stepkeep {
namespace {

/// How often to repeat a call that a signal has interrupted.
enum class Retries : std::uint8_t { none = 0, some = 100 };

/// Some drivers let the kernel's own ENOTSUPP out, for which the C library has no name or text.
std::error_code cause_of(const std::system_error& error) {
  constexpr int kernel_not_supported = 524;
  return error.code().value() == kernel_not_supported
             ? std::make_error_code(std::errc::not_supported)
             : error.code();
}

template <class Call>
auto attempt(std::string_view verb, const Path& path, const Call& call,
             Retries retries = Retries::some) {
  for (auto left = static_cast<int>(retries);; --left) {
    try {
      return call();
    } catch (const std::system_error& error) {
      if (error.code() == std::errc::interrupted && left > 0) continue;
      const auto cause = cause_of(error);
      throw Error(ErrorCode::io, cat("cannot ", verb, ' ', path, ": ", cause.message()), cause);
    }
  }
}

/// Runs `call`, and returns false if it fails in a way that `tolerates` accepts.
template <class Call, class Tolerates>
bool succeeds(const Call& call, const Tolerates& tolerates) {
  try {
    call();
    return true;
  } catch (const Error& error) {
    if (!tolerates(error)) throw;
    return false;
  }
}

InputFile regular_file(const Path& path, std::unique_ptr<File> opened) {
  if (!opened) fail(ErrorCode::malformed, path, " is not a regular file");
  return {path, std::move(opened)};
}

}  // namespace

bool is_unsupported(const Error& error) {
  const auto cause = error.cause();
  return cause == std::errc::function_not_supported || cause == std::errc::not_supported ||
         cause == std::errc::invalid_argument || cause == std::errc::operation_not_permitted ||
         cause == std::errc::cross_device_link;
}

bool is_out_of_space(const Error& error) {
  return error.cause() == std::errc::no_space_on_device || error.cause().value() == EDQUOT;
}

bool is_absent(const Error& error) {
  return error.cause() == std::errc::no_such_file_or_directory ||
         error.cause() == std::errc::not_a_directory;
}

bool is_over_rename_limit(const Error& error) {
  // A rename opens no file, so this is no lack of descriptors. It is gcsfuse's answer.
  return error.cause() == std::errc::too_many_files_open;
}

InputFile::InputFile(Path path, std::unique_ptr<File> file)
    : path_(std::move(path)),
      file_(std::move(file)),
      size_(attempt("read", path_, [&] { return file_->size(); })) {}

void InputFile::read(std::uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const auto bytes = attempt("read", path_, [&] { return file_->read(offset, out); });
    if (bytes == 0) fail(ErrorCode::malformed, path_, " ends early, at byte ", offset);
    offset += bytes;
    out = out.subspan(bytes);
  }
}

std::string InputFile::read_text(std::uint64_t offset, std::size_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string InputFile::read_all(std::size_t limit) const {
  if (size_ > limit) {
    fail(ErrorCode::malformed, path_, " has ", size_, " bytes, and the limit is ", limit);
  }
  return read_text(0, size_);
}

void InputFile::sync() const {
  attempt("sync", path_, [&] { file_->sync(); }, Retries::none);
}

void OutputFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    bytes = bytes.subspan(attempt("write", path_, [&] {
      const auto written = file_->write(bytes);
      if (written == 0) throw std::system_error(std::make_error_code(std::errc::io_error));
      return written;
    }));
  }
}

std::function<void()> OutputFile::write_or_queue(std::span<const std::byte> part) {
  auto sending = file_->queue_part(part);
  if (!sending) write(part);
  return sending;
}

void OutputFile::sync() {
  attempt("sync", path_, [&] { file_->sync(); }, Retries::none);
}

void OutputFile::finish() {
  sync();
  close();
}

void OutputFile::close() {
  attempt("close", path_, [&] { file_->close(); }, Retries::none);
}

FileKind Disk::kind(const Path& path, Links links) const {
  return attempt("look at", path, [&] { return files_->kind(path, links); });
}

bool Disk::is_occupied(const Path& path) const {
  const auto found = kind(path);
  return found == FileKind::folder ? !list(path).empty() : found != FileKind::absent;
}

bool Disk::appears(const Path& path) const {
  constexpr std::chrono::milliseconds longest_pause{1000};
  if (exists(path)) return true;
  const auto deadline = steady_seconds() + habits(path).lag_seconds;
  for (auto pause = longest_pause / 100; steady_seconds() < deadline;
       pause = std::min(2 * pause, longest_pause)) {
    std::this_thread::sleep_for(pause);
    std::ignore = list(path.parent_path());  // That makes some mounts ask their server again.
    if (exists(path)) return true;
  }
  return false;
}

std::string Disk::advice_on_lag(const Path& path) const {
  if (habits(path).lag_seconds == 0) return "";
  return ". If it is, mount it so that new files show at once: with --metadata-ttl minimal for "
         "mountpoint-s3, --metadata-cache-negative-ttl-secs=0 for gcsfuse, or "
         "lookupcache=positive for NFS";
}

std::vector<std::string> Disk::list(const Path& folder) const {
  std::vector<std::string> names;
  succeeds([&] { names = attempt("list", folder, [&] { return files_->list(folder); }); },
           is_absent);
  std::ranges::sort(names);
  return names;
}

Tree Disk::walk(const Path& folder, Links links) const {
  Tree tree;
  walk_into(folder, "", links, tree);
  return tree;
}

void Disk::walk_into(const Path& root, const std::string& prefix, Links links, Tree& tree) const {
  for (const auto& name : list(root / prefix)) {
    const auto inner = prefix + name;
    if (!names::is_inner_path(inner)) {
      fail(ErrorCode::unsupported, "cannot store ", root / inner, ": a path must be UTF-8 without ",
           "control characters or '\\', and at most ", limits::folder_depth, " folders deep");
    }
    const auto found = kind(root / inner, links);
    if (found == FileKind::file) {
      tree.files.push_back(inner);
    } else if (found == FileKind::folder) {
      tree.folders.push_back(inner);
      walk_into(root, inner + "/", links, tree);
    } else {
      fail(ErrorCode::unsupported, "cannot store ", root / inner, ": it is no file or folder");
    }
  }
}

InputFile Disk::open(const Path& path) const {
  return regular_file(path, attempt("open", path, [&] { return files_->open(path); }));
}

InputFile Disk::open(const Path& path, std::uint64_t expected_bytes) const {
  return regular_file(path, attempt("open", path, [&] {
                        return files_->open_with_known_size(path, expected_bytes);
                      }));
}

InputFile Disk::open_past_cache(const Path& path) const {
  return regular_file(path, attempt("open", path, [&] { return files_->open_past_cache(path); }));
}

InputFile Disk::open_lazily(const Path& path) const {
  return {path, attempt("open", path, [&] { return open_for_each_call(*files_, path); })};
}

std::string Disk::read_text(const Path& path, std::size_t limit) const {
  return open(path).read_all(limit);
}

std::optional<std::string> Disk::try_read_text(const Path& path, std::size_t limit) const {
  std::optional<std::string> text;
  succeeds([&] { text = read_text(path, limit); }, is_absent);
  return text;
}

OutputFile Disk::create(const Path& path, std::uint64_t expected_bytes) const {
  return {path, attempt("create", path,
                        [&] { return files_->create(path, IfTaken::fail, expected_bytes); })};
}

OutputFile Disk::create_from(const Path& original, const Path& path, std::uint64_t bytes) const {
  return {path,
          attempt("create", path, [&] { return files_->create_from(original, path, bytes); })};
}

void Disk::write_file(const Path& path, std::string_view text) const {
  auto file = create(path);
  file.write(text);
  file.finish();
}

void Disk::overwrite_file(const Path& path, std::string_view text) const {
  OutputFile file(
      path, attempt("create", path, [&] { return files_->create(path, IfTaken::overwrite, 0); }));
  file.write(text);
  file.finish();
}

void Disk::replace_file(const Path& path, std::string_view text) const {
  const auto draft = path.parent_path() / names::draft(path.filename().native());
  bool renamed = false;
  try {
    write_file(draft, text);
    renamed = succeeds([&] { rename(draft, path, IfTaken::overwrite); }, is_unsupported);
  } catch (...) {
    best_effort([&] { remove(draft); });
    throw;
  }
  if (!renamed) {
    sync_folder(path.parent_path());
    overwrite_file(path, text);
    remove(draft);
  }
  sync_folder(path.parent_path());
}

void Disk::make_folder(const Path& folder) const {
  attempt("create the folder", folder, [&] { files_->make_folder(folder); });
}

void Disk::ensure_folder(const Path& folder) const {
  if (!folder.has_relative_path() || !traits(folder).has_folders) return;
  const auto parent = folder.parent_path();
  if (kind(folder, Links::follow) == FileKind::folder) {
    // Its creator may have been killed before the sync. The parent need not be ours to open.
    succeeds([&] { sync_folder(parent); },
             [](const Error& error) {
               return error.cause() == std::errc::permission_denied ||
                      error.cause() == std::errc::read_only_file_system;
             });
    return;
  }
  ensure_folder(parent);
  succeeds([&] { make_folder(folder); },
           [&](const Error&) { return kind(folder, Links::follow) == FileKind::folder; });
  sync_folder(parent);
}

void Disk::ensure_private_folder(const Path& folder) const {
  ensure_folder(folder.parent_path());
  attempt("create the private folder", folder, [&] { files_->make_private_folder(folder); });
  ensure_folder(folder);
}

void Disk::sync_folder(const Path& folder) const {
  // Some network file systems commit folder entries at once, and refuse this call.
  succeeds([&] { attempt("sync", folder, [&] { files_->sync_folder(folder); }, Retries::none); },
           [](const Error& error) {
             return error.cause() == std::errc::invalid_argument ||
                    error.cause() == std::errc::not_supported;
           });
}

void Disk::rename(const Path& from, const Path& to) const try {
  if (succeeds([&] { rename(from, to, IfTaken::fail); }, is_unsupported)) return;
  // NFS and Lustre refuse the flag. The writer's lock keeps other writers from the name.
  if (exists(to)) {
    throw Error(ErrorCode::io, cat("cannot rename ", from, " to ", to, ": it exists"),
                std::make_error_code(std::errc::file_exists));
  }
  rename(from, to, IfTaken::overwrite);
} catch (const Error& error) {
  if (!is_over_rename_limit(error)) throw;
  throw Error(error.code(),
              cat(error.what(), "; this mount does not rename a folder of so many files. Set ",
                  "commit=marker, and leave out on_existing=replace"),
              error.cause());
}

void Disk::rename(const Path& from, const Path& to, IfTaken if_taken) const {
  // NFS reports a failure when it repeats a rename whose reply was lost.
  succeeds(
      [&] {
        attempt(cat("rename ", from, " to"), to, [&] { files_->rename(from, to, if_taken); });
      },
      [&](const Error&) { return !exists(from) && exists(to); });
}

bool Disk::try_copy(const Path& from, const Path& to, std::uint64_t bytes) const {
  return attempt("create", to, [&] { return files_->copy(from, to, bytes); });
}

bool Disk::try_link(const Path& from, const Path& to) const {
  // NFS may report a failure for a link that it has made.
  const bool is_made = succeeds([&] { attempt("link", to, [&] { files_->link(from, to); }); },
                                [](const Error&) { return true; });
  if (is_same_file(from, to)) return true;
  if (is_made) remove(to);
  return false;
}

void Disk::remove(const Path& path) const {
  succeeds([&] { attempt("remove", path, [&] { files_->remove(path); }); }, is_absent);
}

void Disk::remove_tree(const Path& path) const {
  if (kind(path) == FileKind::folder) {
    for (const auto& name : list(path)) remove_tree(path / name);
  }
  remove(path);
}

void Disk::remove_scratch(const Path& path) const {
  succeeds([&] { remove_tree(path); },
           [](const Error& error) {
             return error.cause() == std::errc::directory_not_empty ||
                    error.cause() == std::errc::device_or_resource_busy;
           });
}

OutputFile Disk::lock(const Path& path) const {
  return {path, attempt("lock", path, [&] { return files_->lock(path); })};
}

}  // namespace stepkeep
