#include "io/retrying_bucket.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <thread>

namespace stepkeep {

Seconds back_off(int failures) {
  std::random_device random;
  return Seconds(std::min(4.0, std::ldexp(0.125, failures)) *
                 std::uniform_real_distribution(0.5, 1.0)(random));
}

bool RetryingBucket::pause(Seconds duration) const {
  const auto end = steady_seconds() + duration.count();
  while (!is_cancelled_ && steady_seconds() < end)
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  return !is_cancelled_;
}

template <class Request>
auto RetryingBucket::retrying(const Request& request, bool is_patient) {
  const auto began = steady_seconds();
  for (int failures = 1;; ++failures) {
    try {
      return request();
    } catch (const Error& error) {
      const bool may_retry = failures < inner_->tries() ||
                             (is_patient && steady_seconds() - began < patience_seconds_);
      if (!is_transient(error) || !may_retry || !pause(back_off(failures))) throw;
    }
  }
}

Bucket::Page RetryingBucket::list_page(const std::string& prefix, const std::string& token) {
  return retrying([&] { return inner_->list_page(prefix, token); });
}

void RetryingBucket::read(const std::string& key, std::uint64_t offset, std::span<std::byte> out) {
  retrying([&] { inner_->read(key, offset, out); });
}

void RetryingBucket::write(const std::string& key, std::span<const std::byte> bytes,
                           IfTaken if_taken) {
  int tries = 0;
  try {
    retrying([&] {
      ++tries;
      inner_->write(key, bytes, if_taken);
    });
  } catch (const Error& error) {
    if (tries == 1 || error.code() != ErrorCode::already_exists) throw;
    // An earlier try may have arrived, and lost only its answer.
    const auto object = find_object(*this, key);
    if (!object || object->bytes != bytes.size()) throw;
    std::vector<std::byte> stored(bytes.size());
    if (!stored.empty()) read(key, 0, stored);
    if (!std::ranges::equal(stored, bytes)) throw;
  }
}

void RetryingBucket::remove(std::span<const std::string> keys) {
  while (!keys.empty()) {
    const auto batch = keys.first(std::min(most_keys_per_removal, keys.size()));
    retrying([&] { inner_->remove(batch); });
    keys = keys.subspan(batch.size());
  }
}

Bucket::Upload RetryingBucket::begin_upload(const std::string& key) {
  return retrying([&] { return inner_->begin_upload(key); });
}

std::string RetryingBucket::write_part(const Upload& upload, std::size_t index,
                                       std::span<const std::byte> bytes) {
  return retrying([&] { return inner_->write_part(upload, index, bytes); });
}

std::string RetryingBucket::copy_part(const Upload& upload, std::size_t index, const Range& from,
                                      std::span<const std::byte> expected) {
  return retrying([&] { return inner_->copy_part(upload, index, from, expected); },
                  /*is_patient=*/false);
}

void RetryingBucket::finish_upload(const Upload& upload, std::span<const std::string> receipts) {
  std::exception_ptr earlier_failure;
  try {
    retrying([&] {
      try {
        inner_->finish_upload(upload, receipts);
      } catch (const Error& error) {
        if (is_transient(error)) earlier_failure = std::current_exception();
        throw;
      }
    });
  } catch (const Error& error) {
    if (!earlier_failure || is_transient(error)) throw;
    // Only this job writes into the folder. So either an earlier try has arrived and lost only its
    // answer, or the server has given the upload up, and the caller may begin it again.
    if (!find_object(*this, upload.key)) std::rethrow_exception(earlier_failure);
  }
}

void RetryingBucket::abort_upload(const Upload& upload) {
  retrying([&] { inner_->abort_upload(upload); });
}

std::vector<Bucket::Upload> RetryingBucket::list_uploads() {
  return retrying([&] { return inner_->list_uploads(); });
}

void RetryingBucket::set_cancelled(bool on) noexcept {
  is_cancelled_ = on;
  inner_->set_cancelled(on);
}

}  // namespace stepkeep
