#include "io/s3/client.hpp"

#include <aws/core/http/HttpClient.h>
#include <aws/s3/model/AbortMultipartUploadRequest.h>
#include <aws/s3/model/CompleteMultipartUploadRequest.h>
#include <aws/s3/model/CreateMultipartUploadRequest.h>
#include <aws/s3/model/DeleteObjectRequest.h>
#include <aws/s3/model/DeleteObjectsRequest.h>
#include <aws/s3/model/GetObjectRequest.h>
#include <aws/s3/model/ListMultipartUploadsRequest.h>
#include <aws/s3/model/ListObjectsV2Request.h>
#include <aws/s3/model/PutObjectRequest.h>
#include <aws/s3/model/UploadPartCopyRequest.h>
#include <aws/s3/model/UploadPartRequest.h>

#include <algorithm>
#include <atomic>
#include <type_traits>

#include "io/s3/sdk/connection.hpp"
#include "io/s3/sdk/request_error.hpp"
#include "io/s3/sdk/streams.hpp"
#include "io/s3/sdk/upload_checksum.hpp"

namespace stepkeep::s3 {
namespace {

namespace model = Aws::S3::Model;
using Aws::S3::S3Errors;

/// XML cannot hold every key, so listings ask for URL encoding. Not every server obliges.
Aws::String decoded(const Aws::String& key, model::EncodingType encoding) {
  return encoding == model::EncodingType::url ? Aws::Utils::StringUtils::URLDecode(key.c_str())
                                              : key;
}

/// A listing that stands still would never end, and one cut short would pass for the whole.
void require_progress(bool has_moved) {
  if (!has_moved)
    throw RequestError(Fault::other, "the server's listing does not lead to its next page");
}

template <class Outcome>
void require_written(Outcome outcome) {
  // Another write of the key was under way, and it may yet fail.
  if (has_status(outcome, Status::CONFLICT))
    throw RequestError(Fault::unavailable, describe(outcome.GetError()));
  if (has_status(outcome, Status::PRECONDITION_FAILED))
    throw RequestError(Fault::taken, "it exists already");
  result_of(std::move(outcome));
}

/// By the endings that AWS reserves for the buckets of S3 Express, and for their access points.
bool is_directory_bucket(std::string_view name) {
  return name.ends_with("--x-s3") || name.ends_with("--xa-s3");
}

/// Stands between a part's ETag and its CRC32 in a receipt, if it was sent with one.
constexpr char receipt_separator = '\n';

model::CompletedPart part_for(std::string_view receipt) {
  const auto end = receipt.find(receipt_separator);
  auto part = model::CompletedPart().WithETag(receipt.substr(0, end));
  if (end != std::string_view::npos) part.SetChecksumCRC32(receipt.substr(end + 1));
  return part;
}

bool is_md5_of(Aws::String etag, std::span<const std::byte> bytes) {
  std::erase(etag, '"');
  return etag == Aws::Utils::HashingUtils::HexEncode(md5_of(bytes));
}

/// With a key from KMS, an ETag is no digest of the bytes.
bool hides_md5(model::ServerSideEncryption encryption) {
  return encryption != model::ServerSideEncryption::NOT_SET &&
         encryption != model::ServerSideEncryption::AES256;
}

class SdkClient final : public Client {
 public:
  explicit SdkClient(const char* bucket) : bucket_(bucket) {}

  void list_page(std::string_view prefix, std::string_view token, Reply& reply) noexcept override {
    serve(reply, [&] {
      const auto next = list(prefix, token, reply);
      if (!next.empty()) reply.set_next_page(next);
    });
  }

  void read(std::string_view key, std::uint64_t offset, std::span<std::byte> out,
            Reply& reply) noexcept override {
    serve(reply, [&] {
      const std::string end = std::to_string(offset + out.size());
      if (get(key, offset, out) < out.size()) {
        throw RequestError(Fault::too_short, "it ends before byte " + end);
      }
    });
  }

  void write(std::string_view key, std::span<const std::byte> bytes, bool only_if_absent,
             Reply& reply) noexcept override {
    serve(reply, [&] {
      auto request = about<model::PutObjectRequest>(key);
      if (only_if_absent) request.SetIfNoneMatch("*");
      require_written(send(request, bytes, [&](const model::PutObjectRequest& it) {
                        return sdk_->PutObject(it);
                      }).first);
    });
  }

  void remove(Texts keys, Reply& reply) noexcept override {
    serve(reply, [&] {
      if (!lacks_batch_removal_ && remove_batch(keys)) return;
      for (const std::string_view key : keys) remove_one(key);
      lacks_batch_removal_ = true;
    });
  }

  void begin_upload(std::string_view key, Reply& reply) noexcept override {
    serve(reply, [&] {
      auto request = about<model::CreateMultipartUploadRequest>(key);
      if (checksum_ == Checksum::crc32)
        request.SetChecksumAlgorithm(model::ChecksumAlgorithm::CRC32);
      reply.add(key, 0, result_of(sdk_->CreateMultipartUpload(request)).GetUploadId());
    });
  }

  void write_part(std::string_view key, std::string_view id, std::size_t index,
                  std::span<const std::byte> bytes, Reply& reply) noexcept override {
    serve(reply, [&] {
      auto request = about<model::UploadPartRequest>(key);
      request.SetUploadId(id);
      request.SetPartNumber(static_cast<int>(index + 1));
      auto [outcome, crc32] = send(
          request, bytes, [&](const model::UploadPartRequest& it) { return sdk_->UploadPart(it); });
      auto receipt = result_of(std::move(outcome)).GetETag();
      if (!crc32.empty()) receipt += receipt_separator + crc32;
      reply.add(key, bytes.size(), receipt);
    });
  }

  void copy_part(std::string_view key, std::string_view id, std::size_t index,
                 std::string_view from, std::uint64_t offset, std::uint64_t bytes,
                 std::span<const std::byte> expected, Reply& reply) noexcept override {
    serve(reply, [&] {
      auto request = about<model::UploadPartCopyRequest>(key);
      request.SetUploadId(id);
      request.SetPartNumber(static_cast<int>(index + 1));
      request.SetCopySource(bucket_ + '/' + Aws::String(from));  // The SDK encodes it.
      request.SetCopySourceRange("bytes=" + std::to_string(offset) + '-' +
                                 std::to_string(offset + bytes - 1));
      auto outcome = sdk_->UploadPartCopy(request);
      if (has_late_error(outcome))
        throw RequestError(Fault::unavailable, "the server failed while it copied");
      if (is_refused_as_it_stands(outcome) && !has_status(outcome, Status::NOT_FOUND) &&
          !has_status(outcome, Status::REQUEST_NOT_MADE))
        lacks_copies_ = true;
      const auto result = result_of(std::move(outcome));
      const auto& etag = result.GetCopyPartResult().GetETag();
      if (etag.empty() || (!expected.empty() && hides_md5(result.GetServerSideEncryption()))) {
        lacks_copies_ = true;
        throw RequestError(Fault::unsupported, "the server reports no digest of a copy");
      }
      reply.add(key, bytes, expected.empty() || is_md5_of(etag, expected) ? etag : "");
    });
  }

  void finish_upload(std::string_view key, std::string_view id, Texts receipts,
                     Reply& reply) noexcept override {
    serve(reply, [&] {
      model::CompletedMultipartUpload parts;
      for (int number = 1; const std::string_view receipt : receipts) {
        parts.AddParts(part_for(receipt).WithPartNumber(number++));
      }
      auto request = about<model::CompleteMultipartUploadRequest>(key);
      request.WithUploadId(id).WithMultipartUpload(std::move(parts)).SetIfNoneMatch("*");
      const LongSilence while_joining_parts;
      auto outcome = sdk_->CompleteMultipartUpload(request);
      if (has_late_error(outcome))
        throw RequestError(Fault::unavailable, "the server failed while it joined the parts");
      require_written(std::move(outcome));
    });
  }

  void abort_upload(std::string_view key, std::string_view id, Reply& reply) noexcept override {
    serve(reply, [&] {
      auto outcome = sdk_->AbortMultipartUpload(
          about<model::AbortMultipartUploadRequest>(key).WithUploadId(id));
      if (!has_error(outcome, S3Errors::NO_SUCH_UPLOAD)) result_of(std::move(outcome));
    });
  }

  void list_uploads(std::string_view prefix, Reply& reply) noexcept override {
    serve(reply, [&] {
      // Not URL-encoded: SeaweedFS says that it has encoded these keys when it has not.
      auto request = below<model::ListMultipartUploadsRequest>(prefix);
      while (true) {
        const auto page = result_of(sdk_->ListMultipartUploads(request));
        for (const auto& upload : page.GetUploads()) {
          reply.add(upload.GetKey(), 0, upload.GetUploadId());
        }
        if (!page.GetIsTruncated()) return;
        // A directory bucket goes by the key's marker alone.
        const Aws::String& key = page.GetNextKeyMarker();
        const Aws::String& id = page.GetNextUploadIdMarker();
        require_progress(id.empty() ? !key.empty() && key != request.GetKeyMarker()
                                    : id != request.GetUploadIdMarker());
        request.SetKeyMarker(key);
        if (!id.empty()) request.SetUploadIdMarker(id);
      }
    });
  }

  void set_cancelled(bool on) noexcept override {
    on ? sdk_->DisableRequestProcessing() : sdk_->EnableRequestProcessing();
  }

  [[nodiscard]] CopyCheck copy_check() const noexcept override {
    return lacks_copies_ || checksum_ != Checksum::md5 ? CopyCheck::none : connection_.copy_check;
  }

  [[nodiscard]] int tries() const noexcept override { return tries_; }

  void destroy() noexcept override {
    // Once `exit` has begun, the SDK's static objects may be gone.
    if (is_exiting()) return;
    const NoSigpipe no_sigpipe;
    delete this;
  }

 private:
  void serve(Reply& reply, const auto& work) noexcept {
    s3::serve(reply, [&] {
      try {
        work();
      } catch (CredentialsError& error) {
        if (connection_.credentials->note_refusal()) error.fault = Fault::unavailable;
        throw;
      }
    });
  }

  template <class Request>
  Request about(std::string_view key) const {
    return Request().WithBucket(bucket_).WithKey(key);
  }

  template <class Request>
  Request below(std::string_view prefix) const {
    auto request = Request().WithBucket(bucket_);
    if (!prefix.empty()) request.SetPrefix(prefix);
    return request;
  }

  /// Adds one page to `reply`, and returns the token of the next. A directory bucket takes only
  /// prefixes that end in '/'. For any other, its folder is listed one level deep, and then each
  /// folder in that which matches.
  Aws::String list(std::string_view prefix, std::string_view token, Reply& reply) {
    const auto folder = prefix.substr(0, prefix.rfind('/') + 1);
    const auto ask = [&](bool by_folder) {
      auto request = below<model::ListObjectsV2Request>(by_folder ? folder : prefix);
      request.SetEncodingType(model::EncodingType::url);
      if (by_folder) request.SetDelimiter("/");
      if (!token.empty()) request.SetContinuationToken(token);
      return sdk_->ListObjectsV2(request);
    };
    const bool is_partial = folder != prefix;
    const bool by_folder = is_partial && lists_only_folders_;
    auto outcome = ask(by_folder);
    if (is_partial && !by_folder && has_status(outcome, Status::BAD_REQUEST) &&
        is_refused_as_it_stands(outcome)) {
      outcome = ask(true);
      if (outcome.IsSuccess()) lists_only_folders_ = true;
    }
    const auto page = result_of(std::move(outcome));
    // The SDK takes any page that a proxy or another service sends for an empty listing.
    if (page.GetName().empty()) throw RequestError(Fault::other, "the answer is not an S3 listing");
    for (const auto& object : page.GetContents()) {
      const auto key = decoded(object.GetKey(), page.GetEncodingType());
      if (key.starts_with(prefix))
        reply.add(key, static_cast<std::uint64_t>(object.GetSize()), object.GetETag());
    }
    for (const auto& common : page.GetCommonPrefixes()) {
      const auto inner = decoded(common.GetPrefix(), page.GetEncodingType());
      if (!is_partial || !inner.starts_with(prefix) || !inner.ends_with('/')) continue;
      for (auto next = list(inner, {}, reply); !next.empty();) next = list(inner, next, reply);
    }
    if (!page.GetIsTruncated()) return {};
    const Aws::String& next = page.GetNextContinuationToken();
    require_progress(!next.empty() && next != token);
    return next;
  }

  /// Has `call` send `request` with `bytes` and their checksum. Returns the outcome, and the
  /// checksum if that is a CRC32.
  template <class Request, class Call>
  std::pair<std::invoke_result_t<Call, Request>, Aws::String> send(const Request& request,
                                                                   std::span<const std::byte> bytes,
                                                                   const Call& call) {
    const auto send_with = [&](Checksum kind) {
      auto whole = request;
      const auto value = add_checksum(whole, bytes, kind);
      whole.SetBody(stream_from(bytes));
      return std::pair(call(whole), kind == Checksum::crc32 ? value : "");
    };
    auto sent = send_with(checksum_);
    const auto& outcome = sent.first;
    if (has_status(outcome, Status::NOT_IMPLEMENTED) && mentions(outcome.GetError(), {"md5"})) {
      checksum_ = Checksum::crc32;
      sent = send_with(Checksum::crc32);
    }
    if (!outcome.IsSuccess() &&
        mentions(outcome.GetError(), {"baddigest", "invaliddigest", "sha256mismatch",
                                      "checksummismatch", "incompletebody"})) {
      throw RequestError(Fault::unavailable,
                         describe(outcome.GetError()) + "; the bytes changed on their way");
    }
    return sent;
  }

  /// Returns how many bytes came.
  std::size_t get(std::string_view key, std::uint64_t offset, std::span<std::byte> out) {
    auto request = about<model::GetObjectRequest>(key);
    const std::string range = std::to_string(offset) + '-';
    request.SetRange("bytes=" + range + std::to_string(offset + out.size() - 1));
    std::size_t received = 0;
    request.SetResponseStreamFactory(stream_into(out, received));
    auto outcome = sdk_->GetObject(request);
    if (has_error(outcome, S3Errors::NO_SUCH_KEY))
      throw RequestError(Fault::absent, "no such object");
    if (has_status(outcome, Status::REQUESTED_RANGE_NOT_SATISFIABLE)) return 0;
    const auto result = result_of(std::move(outcome));
    if (offset > 0 && received > 0 && !result.GetContentRange().starts_with("bytes " + range)) {
      throw RequestError(Fault::other, "the server did not send the range that was asked for");
    }
    return received;
  }

  void remove_one(std::string_view key) {
    auto outcome = sdk_->DeleteObject(about<model::DeleteObjectRequest>(key));
    if (!has_error(outcome, S3Errors::NO_SUCH_KEY)) result_of(std::move(outcome));
  }

  /// Returns false if the request is refused. Stores that lack it say so in many ways.
  bool remove_batch(Texts keys) {
    model::Delete batch;
    batch.SetQuiet(true);
    for (const std::string_view key : keys)
      batch.AddObjects(model::ObjectIdentifier().WithKey(key));
    auto request = model::DeleteObjectsRequest().WithBucket(bucket_).WithDelete(std::move(batch));
    // The SDK adds the checksum that this request must have, but older servers know only MD5.
    if (checksum_ == Checksum::md5) {
      const auto body = request.SerializePayload();
      add_checksum(request, std::as_bytes(std::span(body)), Checksum::md5);
    }
    auto outcome = sdk_->DeleteObjects(request);
    if (is_refused_as_it_stands(outcome)) return false;
    const auto result = result_of(std::move(outcome));
    for (const auto& error : result.GetErrors()) {
      if (error.GetCode() == "NoSuchKey") continue;
      throw RequestError(Fault::other,
                         "the server answered " + error.GetCode() + " for " + error.GetKey());
    }
    return true;
  }

  Aws::String bucket_;
  Connection connection_ = connect();
  Aws::S3::S3Client* sdk_ = connection_.client.get();
  int tries_ = configured_tries();
  // What the store lacks is also learnt from its refusals, since an endpoint may hide its kind.
  std::atomic<Checksum> checksum_ =
      md5() != nullptr && !is_directory_bucket(bucket_) ? Checksum::md5 : Checksum::crc32;
  std::atomic<bool> lists_only_folders_ = is_directory_bucket(bucket_);
  std::atomic<bool> lacks_batch_removal_ = false;
  std::atomic<bool> lacks_copies_ = false;
};

}  // namespace

Client* stepkeep_s3_connect(const char* bucket, Reply* reply) noexcept {
  Client* client = nullptr;
  serve(*reply, [&] {
    start_sdk();
    client = std::make_unique<SdkClient>(bucket).release();
  });
  return client;
}

}  // namespace stepkeep::s3
