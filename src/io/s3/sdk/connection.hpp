#pragma once

#include <aws/s3/S3Client.h>

#include <memory>

namespace stepkeep::s3 {

/// A client with the standard credentials, region, endpoint, addressing and proxy, which retries
/// nothing. After `DisableRequestProcessing`, its requests end within about a second, even if the
/// server hangs.
std::unique_ptr<Aws::S3::S3Client> connect();

/// `AWS_MAX_ATTEMPTS`, or the profile's `max_attempts`, or else 3.
int configured_tries();

/// While it lives, this thread's requests may go without an answer for many minutes.
class LongSilence {
 public:
  LongSilence();
  LongSilence(const LongSilence&) = delete;
  LongSilence& operator=(const LongSilence&) = delete;
  ~LongSilence();
};

}  // namespace stepkeep::s3
