#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <exception>
#include <utility>

#include "base/fail.hpp"
#include "base/process_mark.hpp"
#include "format/names.hpp"
#include "io/bucket.hpp"
#include "io/s3/client.hpp"

namespace stepkeep {
namespace {

/// Collects a reply into this side's types.
class Answer final : public s3::Reply {
 public:
  Answer(std::string_view verb, std::string_view address, std::string_view key = {})
      : request_(cat("cannot ", verb, " ", address, key.empty() ? "" : "/", key)) {}

  void add(std::string_view key, std::uint64_t bytes, std::string_view tag) noexcept override {
    hold_failure([&] { entries_.push_back({std::string(key), bytes, std::string(tag)}); });
  }

  void set_next_page(std::string_view token) noexcept override {
    hold_failure([&] { next_page_ = token; });
  }
  [[nodiscard]] const std::string& next_page() const { return next_page_; }

  void fail(s3::Fault fault, std::string_view cause) noexcept override {
    hold_failure([&] {
      const std::string message = cat(request_, ": ", cause);
      if (fault == s3::Fault::taken) throw Error(ErrorCode::already_exists, message);
      if (fault == s3::Fault::too_short) throw Error(ErrorCode::malformed, message);
      auto number = std::errc::io_error;
      if (fault == s3::Fault::absent) number = std::errc::no_such_file_or_directory;
      if (fault == s3::Fault::unavailable) number = std::errc::resource_unavailable_try_again;
      if (fault == s3::Fault::unsupported) number = std::errc::not_supported;
      throw Error(ErrorCode::io, message, std::make_error_code(number));
    });
  }

  /// The entries, unless there was a failure to throw.
  std::vector<Bucket::Object> take() {
    if (failure_) std::rethrow_exception(failure_);
    return std::move(entries_);
  }

 private:
  void hold_failure(const auto& work) noexcept {
    try {
      work();
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  std::string request_;
  std::vector<Bucket::Object> entries_;
  std::string next_page_;
  std::exception_ptr failure_;
};

/// Looks beside this code's own file, then in an installed tree, then where the loader does.
void* load_library() {
  std::string complaint;
  for (const char* folder : {"$ORIGIN/", "$ORIGIN/../lib/", ""}) {
    const std::string path = cat(folder, STEPKEEP_S3_LIBRARY);
    if (void* library = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    // A library that is there, but lacks one of the SDK's, says more than an absent one.
    const std::string_view error = ::dlerror();
    if (complaint.empty() || error.find(STEPKEEP_S3_LIBRARY ":") == std::string_view::npos) {
      complaint = error;
    }
  }
  fail(ErrorCode::invalid_setting, "s3:// needs stepkeep's S3 part, which did not load (",
       complaint,
       "). For Python and the command, install the wheel that './dev wheel' makes. Or install the "
       "AWS SDK for C++, such as with 'conda install -c conda-forge aws-sdk-cpp', and build "
       "stepkeep again; a C++ program then links stepkeep::s3");
}

/// A client, which belongs to the process that made it.
class Connection {
 public:
  Connection(const std::string& address, const std::string& name) {
    static const auto connect = reinterpret_cast<decltype(&s3::stepkeep_s3_connect)>(
        ::dlsym(load_library(), "stepkeep_s3_connect"));
    process_.set();
    Answer answer("open", address);
    client_ = connect(name.c_str(), &answer);
    answer.take();
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() {
    if (!process_.is_in_child()) client_->destroy();
  }

  /// Null in a forked child, whose copies of the sockets are its parent's.
  [[nodiscard]] s3::Client* client() const { return process_.is_in_child() ? nullptr : client_; }

 private:
  ProcessMark process_;
  s3::Client* client_ = nullptr;
};

class S3Bucket final : public Bucket {
 public:
  S3Bucket(std::string address, std::string name, std::string prefix)
      : address_(std::move(address)),
        name_(std::move(name)),
        prefix_(std::move(prefix)),
        connection_(new Connection(address_, name_)),
        tries_(client().tries()) {}
  S3Bucket(const S3Bucket&) = delete;
  S3Bucket& operator=(const S3Bucket&) = delete;
  ~S3Bucket() override { delete connection_.load(); }

  Page list_page(const std::string& prefix, const std::string& token) override {
    Answer answer("list", address_);
    client().list_page(prefix_ + prefix, token, answer);
    return {below_prefix(answer.take()), answer.next_page()};
  }

  void read(const std::string& key, std::uint64_t offset, std::span<std::byte> out) override {
    Answer answer("read", address_, key);
    client().read(prefix_ + key, offset, out, answer);
    answer.take();
  }

  void write(const std::string& key, std::span<const std::byte> bytes, IfTaken if_taken) override {
    Answer answer("write", address_, key);
    client().write(prefix_ + key, bytes, if_taken == IfTaken::fail, answer);
    answer.take();
  }

  void remove(std::span<const std::string> keys) override {
    std::vector<std::string> whole;
    for (const std::string& key : keys) whole.push_back(prefix_ + key);
    Answer answer("remove objects from", address_);
    client().remove(std::vector<std::string_view>(whole.begin(), whole.end()), answer);
    answer.take();
  }

  Upload begin_upload(const std::string& key) override {
    Answer answer("begin to upload", address_, key);
    client().begin_upload(prefix_ + key, answer);
    return {key, answer.take().at(0).version};
  }

  std::string write_part(const Upload& upload, std::size_t index,
                         std::span<const std::byte> bytes) override {
    Answer answer("write a part of", address_, upload.key);
    client().write_part(prefix_ + upload.key, upload.id, index, bytes, answer);
    return answer.take().at(0).version;
  }

  std::string copy_part(const Upload& upload, std::size_t index, const Range& from,
                        std::span<const std::byte> expected) override {
    Answer answer("copy a part of", address_, upload.key);
    client().copy_part(prefix_ + upload.key, upload.id, index, prefix_ + from.key, from.offset,
                       from.bytes, expected, answer);
    return answer.take().at(0).version;
  }

  void finish_upload(const Upload& upload, std::span<const std::string> receipts) override {
    Answer answer("finish uploading", address_, upload.key);
    client().finish_upload(prefix_ + upload.key, upload.id,
                           std::vector<std::string_view>(receipts.begin(), receipts.end()), answer);
    answer.take();
  }

  void abort_upload(const Upload& upload) override {
    Answer answer("abort uploading", address_, upload.key);
    client().abort_upload(prefix_ + upload.key, upload.id, answer);
    answer.take();
  }

  std::vector<Upload> list_uploads() override {
    Answer answer("list the uploads to", address_);
    client().list_uploads(prefix_, answer);
    std::vector<Upload> uploads;
    for (Object& entry : below_prefix(answer.take())) {
      uploads.push_back({std::move(entry.key), std::move(entry.version)});
    }
    return uploads;
  }

  void set_cancelled(bool on) noexcept override {
    is_cancelled_ = on;
    if (auto* own = connection_.load()->client()) own->set_cancelled(on);
  }

  Reuse reuse() override {
    const auto check = client().copy_check();
    if (check == s3::CopyCheck::digest) return Reuse::checked_parts;
    return check == s3::CopyCheck::reading ? Reuse::copy : Reuse::none;
  }

  [[nodiscard]] int tries() const noexcept override { return tries_; }

 private:
  /// A forked child connects anew. That takes no lock, which a thread of the parent might hold, and
  /// leaves the parent's connection in memory, at which another thread may be looking.
  s3::Client& client() {
    auto* known = connection_.load();
    if (auto* own = known->client()) return *own;
    auto fresh = std::make_unique<Connection>(address_, name_);
    if (connection_.compare_exchange_strong(known, fresh.get())) known = fresh.release();
    if (is_cancelled_) known->client()->set_cancelled(true);
    return *known->client();
  }

  /// Makes the keys relative, and drops the markers that some tools write for folders.
  std::vector<Object> below_prefix(std::vector<Object> entries) const {
    std::erase_if(entries, [&](const Object& entry) {
      return !entry.key.starts_with(prefix_) || entry.key.ends_with('/');
    });
    for (Object& entry : entries) entry.key.erase(0, prefix_.size());
    return entries;
  }

  std::string address_;
  std::string name_;
  std::string prefix_;  ///< Empty, or ends in '/'.
  std::atomic<bool> is_cancelled_ = false;
  std::atomic<Connection*> connection_;
  int tries_;
};

}  // namespace

std::unique_ptr<Bucket> open_bucket(const std::string& address) {
  const std::string path = cat(address.substr(names::bucket_scheme.size()), '/');
  const std::string name = path.substr(0, path.find('/'));
  const auto fits = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '.' || c == '_';
  };
  // The address is not repeated, since it may be a URL with a password in it.
  if (name.empty() || !std::ranges::all_of(name, fits)) {
    fail(ErrorCode::invalid_setting,
         "s3:// must be followed by a bucket's name, of letters, digits, '-', '.' and '_'. "
         "Credentials and the endpoint come from the AWS_* environment variables or a profile");
  }
  // A request's URL would drop these, so that what is written would never be listed.
  for (const std::string_view part : {"//", "/./", "/../"}) {
    if (cat('/', path).find(part) != std::string::npos) {
      fail(ErrorCode::invalid_setting, quote(address), " has an empty, '.' or '..' part");
    }
  }
  return std::make_unique<S3Bucket>(address, name, path.substr(name.size() + 1));
}

}  // namespace stepkeep
