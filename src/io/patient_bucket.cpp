#include "io/patient_bucket.hpp"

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

template <class Request>
auto PatientBucket::patiently(const Request& request) {
  const auto began = steady_seconds();
  for (int failures = 1;; ++failures) {
    try {
      return request();
    } catch (const Error& error) {
      if (!is_transient(error) || is_cancelled_ || steady_seconds() - began >= patience_seconds_)
        throw;
    }
    std::this_thread::sleep_for(back_off(failures));
  }
}

std::vector<Bucket::Object> PatientBucket::list(const std::string& prefix) {
  return patiently([&] { return inner_->list(prefix); });
}

void PatientBucket::read(const std::string& key, std::uint64_t offset, std::span<std::byte> out) {
  patiently([&] { inner_->read(key, offset, out); });
}

void PatientBucket::write(const std::string& key, std::span<const std::byte> bytes,
                          IfTaken if_taken) {
  int tries = 0;
  try {
    patiently([&] {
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

void PatientBucket::remove(std::span<const std::string> keys) {
  patiently([&] { inner_->remove(keys); });
}

Bucket::Upload PatientBucket::begin_upload(const std::string& key) {
  return patiently([&] { return inner_->begin_upload(key); });
}

std::string PatientBucket::write_part(const Upload& upload, std::size_t index,
                                      std::span<const std::byte> bytes) {
  return patiently([&] { return inner_->write_part(upload, index, bytes); });
}

void PatientBucket::finish_upload(const Upload& upload, std::span<const std::string> receipts) {
  int tries = 0;
  try {
    patiently([&] {
      ++tries;
      inner_->finish_upload(upload, receipts);
    });
  } catch (const Error& error) {
    // Likewise. Only this job writes into the folder, which it has claimed.
    const bool was_taken = tries == 1 && error.code() == ErrorCode::already_exists;
    if (was_taken || is_transient(error) || !find_object(*this, upload.key)) throw;
  }
}

void PatientBucket::set_cancelled(bool on) noexcept {
  is_cancelled_ = on;
  inner_->set_cancelled(on);
}

}  // namespace stepkeep
