#include "io/s3/sdk/connection.hpp"

#include <aws/core/auth/AWSCredentialsProvider.h>
#include <aws/core/client/DefaultRetryStrategy.h>
#include <aws/core/config/ConfigAndCredentialsCacheManager.h>
#include <aws/core/config/EndpointResolver.h>
#include <aws/core/http/HttpRequest.h>
#include <aws/core/http/HttpResponse.h>
#include <aws/core/http/URI.h>
#include <aws/core/http/curl/CurlHttpClient.h>
#include <aws/core/platform/Environment.h>
#include <unistd.h>

#include <charconv>
#include <stdexcept>

#include "io/s3/copy_check.hpp"
#include "io/s3/sdk/process.hpp"

namespace stepkeep::s3 {
namespace {

constexpr long connect_milliseconds = 5'000;
constexpr long silence_milliseconds = 20'000;
constexpr long long_silence_seconds = 900;
constexpr unsigned most_connections = 32;
constexpr long socket_buffer_bytes = 512L << 10;

thread_local bool allows_long_silence = false;
thread_local bool was_signed = false;

/// Whether the bucket's name goes into the host's name. This SDK does not read the key by itself.
bool uses_virtual_host(const Aws::S3::S3ClientConfiguration& config) {
  const auto style = Aws::Config::GetCachedConfigValue(config.profileName, "addressing_style");
  if (style.empty() || style == "auto") return config.endpointOverride.empty();
  if (style == "virtual" || style == "path") return style == "virtual";
  throw std::runtime_error("addressing_style in the AWS profile must be auto, virtual or path");
}

/// The file of certificates to trust, or "" for libcurl's default. That default is fixed when
/// libcurl is built, so on another host, as in a wheel, it may not exist.
Aws::String host_certificates() {
  if (auto chosen = Aws::Environment::GetEnv("SSL_CERT_FILE"); !chosen.empty()) return chosen;
  const char* built_in = curl_version_info(CURLVERSION_NOW)->cainfo;
  if (built_in == nullptr || ::access(built_in, R_OK) == 0) return "";
  // Debian's, Red Hat's and SUSE's.
  for (const char* file : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem"}) {
    if (::access(file, R_OK) == 0) return file;
  }
  return "";
}

Aws::S3::S3ClientConfiguration configuration() {
  using Aws::Client::ClientConfiguration;
  Aws::S3::S3ClientConfiguration config;
  config.connectTimeoutMs = connect_milliseconds;
  config.requestTimeoutMs = silence_milliseconds;
  config.maxConnections = most_connections;
  // The core's RetryingBucket repeats requests. After a refusal for a wrong clock, the SDK still
  // corrects its signer, and marks the error as one to retry.
  config.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(0);
  config.endpointOverride = Aws::Config::EndpointResolver::EndpointSource("s3", config.profileName);
  config.useVirtualAddressing = uses_virtual_host(config);
  // As the AWS command does.
  config.allowSystemProxy = true;
  config.caFile = ClientConfiguration::LoadConfigFromEnvOrProfileCaseSensitive(
      "AWS_CA_BUNDLE", config.profileName, "ca_bundle", {}, host_certificates(),
      [](const char* value) { return Aws::String(value); });
  // Many other servers refuse the checksums that the SDK would add. See upload_checksum.hpp.
  config.checksumConfig = {Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED,
                           Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED};
  return config;
}

/// The SDK's own transport notices that it should stop only when bytes move.
class StoppableTransport final : public Aws::Http::CurlHttpClient {
 public:
  StoppableTransport(const Aws::Client::ClientConfiguration& config,
                     std::shared_ptr<Credentials> credentials)
      : CurlHttpClient(config), credentials_(std::move(credentials)) {}

  std::shared_ptr<Aws::Http::HttpResponse> MakeRequest(
      const std::shared_ptr<Aws::Http::HttpRequest>& request,
      Aws::Utils::RateLimits::RateLimiterInterface* read_limiter,
      Aws::Utils::RateLimits::RateLimiterInterface* write_limiter) const override {
    was_signed = request->HasAuthorization();
    auto response = CurlHttpClient::MakeRequest(request, read_limiter, write_limiter);
    if (was_signed && static_cast<int>(response->GetResponseCode()) / 100 == 2)
      credentials_->note_acceptance();
    return response;
  }

 protected:
  void OverrideOptionsOnConnectionHandle(CURL* handle) const override {
    curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, should_stop);
    curl_easy_setopt(handle, CURLOPT_XFERINFODATA, this);
    curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, socket_buffer_bytes);
    curl_easy_setopt(handle, CURLOPT_UPLOAD_BUFFERSIZE, socket_buffer_bytes);
    curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME,
                     allows_long_silence ? long_silence_seconds : silence_milliseconds / 1000);
  }

 private:
  static int should_stop(void* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    auto& transport = *static_cast<StoppableTransport*>(self);
    if (is_exiting()) transport.DisableRequestProcessing();
    return transport.IsRequestProcessingEnabled() ? 0 : 1;
  }

  std::shared_ptr<Credentials> credentials_;
};

}  // namespace

Connection connect() {
  const auto config = configuration();
  auto credentials = std::make_shared<Credentials>(config.credentialProviderConfig);
  auto client = std::make_unique<Aws::S3::S3Client>(credentials, nullptr, config);
  // The SDK's way to choose a transport is a global factory, which would change the host's clients.
  const_cast<std::shared_ptr<Aws::Http::HttpClient>&>(client->GetHttpClient()) =
      std::make_shared<StoppableTransport>(config, credentials);
  return {std::move(credentials), std::move(client),
          copy_check_at(Aws::Http::URI(config.endpointOverride).GetAuthority())};
}

bool was_last_request_signed() { return was_signed; }

int configured_tries() {
  constexpr int usual = 3;
  const auto text = Aws::Client::ClientConfiguration::LoadConfigFromEnvOrProfile(
      "AWS_MAX_ATTEMPTS", Aws::Auth::GetConfigProfileName(), "max_attempts", {}, "");
  int tries = usual;
  std::from_chars(text.data(), text.data() + text.size(), tries);
  return tries;
}

LongSilence::LongSilence() { allows_long_silence = true; }
LongSilence::~LongSilence() { allows_long_silence = false; }

}  // namespace stepkeep::s3
