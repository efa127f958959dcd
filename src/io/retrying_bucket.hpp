#pragma once

#include <atomic>

#include "base/clock.hpp"
#include "io/bucket.hpp"

namespace stepkeep {

/// The pause after so many failures in a row. It doubles up to 4 s, with jitter that keeps many
/// jobs from coming back at one moment.
Seconds back_off(int failures);

/// The one place where a request is made again, while the server is busy or out of reach. Each is
/// tried as often as the inner bucket's `tries` says, and then for as long as the patience lasts.
class RetryingBucket final : public Bucket {
 public:
  explicit RetryingBucket(std::shared_ptr<Bucket> inner) : inner_(std::move(inner)) {}

  /// The patience begins as 0.
  void set_patience(double seconds) { patience_seconds_ = seconds; }

  Page list_page(const std::string& prefix, const std::string& token) override;
  void read(const std::string& key, std::uint64_t offset, std::span<std::byte> out) override;
  void write(const std::string& key, std::span<const std::byte> bytes, IfTaken if_taken) override;
  void remove(std::span<const std::string> keys) override;
  Upload begin_upload(const std::string& key) override;
  std::string write_part(const Upload& upload, std::size_t index,
                         std::span<const std::byte> bytes) override;
  /// It has no patience: a server that keeps failing to copy may still take an upload.
  std::string copy_part(const Upload& upload, std::size_t index, const Range& from,
                        std::span<const std::byte> expected) override;
  void finish_upload(const Upload& upload, std::span<const std::string> receipts) override;
  void abort_upload(const Upload& upload) override;
  std::vector<Upload> list_uploads() override;
  void set_cancelled(bool on) noexcept override;
  Reuse reuse() override { return inner_->reuse(); }

 private:
  template <class Request>
  auto retrying(const Request& request, bool is_patient = true);
  /// Returns false if the requests are cancelled meanwhile.
  [[nodiscard]] bool pause(Seconds duration) const;

  std::shared_ptr<Bucket> inner_;
  std::atomic<double> patience_seconds_ = 0;
  std::atomic<bool> is_cancelled_ = false;
};

}  // namespace stepkeep
