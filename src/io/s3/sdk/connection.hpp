#pragma once

#include <aws/s3/S3Client.h>

#include <memory>

#include "io/s3/client.hpp"
#include "io/s3/sdk/credentials.hpp"

namespace stepkeep::s3 {

struct Connection {
  std::shared_ptr<Credentials> credentials;
  std::unique_ptr<Aws::S3::S3Client> client;
  CopyCheck copy_check;
};

/// A client with the standard credentials, region, endpoint, addressing and proxy, which retries
/// nothing. After `DisableRequestProcessing`, its requests end within about a second, even if the
/// server hangs.
Connection connect();

/// Whether this thread's last request had credentials. The SDK sends it unsigned if it finds none.
bool was_last_request_signed();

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
