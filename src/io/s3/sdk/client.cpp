#include "io/s3/client.hpp"

#include <aws/core/http/HttpClient.h>
#include <aws/core/utils/HashingUtils.h>
#include <aws/s3/model/AbortMultipartUploadRequest.h>
#include <aws/s3/model/CompleteMultipartUploadRequest.h>
#include <aws/s3/model/CreateMultipartUploadRequest.h>
#include <aws/s3/model/DeleteObjectRequest.h>
#include <aws/s3/model/DeleteObjectsRequest.h>
#include <aws/s3/model/GetObjectRequest.h>
#include <aws/s3/model/ListMultipartUploadsRequest.h>
#include <aws/s3/model/ListObjectsV2Request.h>
#include <aws/s3/model/PutObjectRequest.h>
#include <aws/s3/model/UploadPartRequest.h>

#include <algorithm>
#include <atomic>
#include <type_traits>

#include "io/s3/sdk/connection.hpp"
#include "io/s3/sdk/request_error.hpp"
#include "io/s3/sdk/streams.hpp"

namespace stepkeep::s3 {
namespace {

namespace model = Aws::S3::Model;
using Aws::S3::S3Errors;
using Aws::Utils::HashingUtils;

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

class SdkClient final : public Client {
 public:
  explicit SdkClient(const char* bucket) : bucket_(bucket) {}

  void list_page(std::string_view prefix, std::string_view token, Reply& reply) noexcept override {
    serve(reply, [&] {
      auto request = model::ListObjectsV2Request().WithBucket(bucket_).WithPrefix(prefix);
      request.SetEncodingType(model::EncodingType::url);
      if (!token.empty()) request.SetContinuationToken(token);
      const auto page = result_of(sdk_->ListObjectsV2(request));
      // The SDK takes any page that a proxy or another service sends for an empty listing.
      if (page.GetName().empty())
        throw RequestError(Fault::other, "the answer is not an S3 listing");
      for (const auto& object : page.GetContents()) {
        reply.add(decoded(object.GetKey(), page.GetEncodingType()),
                  static_cast<std::uint64_t>(object.GetSize()), object.GetETag());
      }
      if (!page.GetIsTruncated()) return;
      const Aws::String& next = page.GetNextContinuationToken();
      require_progress(!next.empty() && next != token);
      reply.set_next_page(next);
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
      require_written(send(request, bytes, [&] { return sdk_->PutObject(request); }));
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
      const auto request = about<model::CreateMultipartUploadRequest>(key);
      reply.add(key, 0, result_of(sdk_->CreateMultipartUpload(request)).GetUploadId());
    });
  }

  void write_part(std::string_view key, std::string_view id, std::size_t index,
                  std::span<const std::byte> bytes, Reply& reply) noexcept override {
    serve(reply, [&] {
      auto request = about<model::UploadPartRequest>(key);
      request.SetUploadId(id);
      request.SetPartNumber(static_cast<int>(index + 1));
      auto outcome = send(request, bytes, [&] { return sdk_->UploadPart(request); });
      reply.add(key, bytes.size(), result_of(std::move(outcome)).GetETag());
    });
  }

  void finish_upload(std::string_view key, std::string_view id, Texts receipts,
                     Reply& reply) noexcept override {
    serve(reply, [&] {
      model::CompletedMultipartUpload parts;
      for (int number = 1; const std::string_view receipt : receipts) {
        parts.AddParts(model::CompletedPart().WithPartNumber(number++).WithETag(receipt));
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
      auto request = model::ListMultipartUploadsRequest().WithBucket(bucket_).WithPrefix(prefix);
      while (true) {
        const auto page = result_of(sdk_->ListMultipartUploads(request));
        for (const auto& upload : page.GetUploads()) {
          reply.add(upload.GetKey(), 0, upload.GetUploadId());
        }
        if (!page.GetIsTruncated()) return;
        const Aws::String& id = page.GetNextUploadIdMarker();
        require_progress(!id.empty() && id != request.GetUploadIdMarker());
        request.WithKeyMarker(page.GetNextKeyMarker()).SetUploadIdMarker(id);
      }
    });
  }

  void set_cancelled(bool on) noexcept override {
    on ? sdk_->DisableRequestProcessing() : sdk_->EnableRequestProcessing();
  }

  [[nodiscard]] int tries() const noexcept override { return tries_; }

  void destroy() noexcept override {
    // Once `exit` has begun, the SDK's static objects may be gone.
    if (is_exiting()) return;
    const NoSigpipe no_sigpipe;
    delete this;
  }

 private:
  template <class Request>
  Request about(std::string_view key) const {
    return Request().WithBucket(bucket_).WithKey(key);
  }

  /// Runs `call`, which sends `request`, with `bytes` as its body. A bucket with Object Lock wants
  /// a checksum of each. That costs a pass over the bytes, so it is added only once it was asked
  /// for.
  template <class Request, class Call>
  std::invoke_result_t<Call> send(Request& request, std::span<const std::byte> bytes,
                                  const Call& call) {
    const bool has_checksum = needs_checksums_;
    if (has_checksum) {
      request.SetContentMD5(
          HashingUtils::Base64Encode(HashingUtils::CalculateMD5(*stream_from(bytes))));
    }
    request.SetBody(stream_from(bytes));
    auto outcome = call();
    if (has_checksum || !has_status(outcome, Status::BAD_REQUEST) ||
        !mentions(outcome.GetError(), {"md5", "checksum"}))
      return outcome;
    needs_checksums_ = true;
    return send(request, bytes, call);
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
    // The request must have a checksum, and older servers know only this one.
    request.SetAdditionalCustomHeaderValue(
        "content-md5",
        HashingUtils::Base64Encode(HashingUtils::CalculateMD5(request.SerializePayload())));
    auto outcome = sdk_->DeleteObjects(request);
    if (!outcome.IsSuccess() && !is_passing(outcome.GetError())) return false;
    const auto result = result_of(std::move(outcome));
    for (const auto& error : result.GetErrors()) {
      if (error.GetCode() == "NoSuchKey") continue;
      throw RequestError(Fault::other,
                         "the server answered " + error.GetCode() + " for " + error.GetKey());
    }
    return true;
  }

  Aws::String bucket_;
  std::unique_ptr<Aws::S3::S3Client> sdk_ = connect();
  int tries_ = configured_tries();
  std::atomic<bool> needs_checksums_ = false;
  std::atomic<bool> lacks_batch_removal_ = false;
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
