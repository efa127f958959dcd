#pragma once

#include <aws/s3/S3Client.h>

#include <memory>

namespace stepkeep::s3 {

/// A client with the standard credentials, region, endpoint, proxy and retries. After
/// `DisableRequestProcessing`, its requests end within about a second, even if the server hangs.
std::unique_ptr<Aws::S3::S3Client> connect();

}  // namespace stepkeep::s3
