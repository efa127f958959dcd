#include "save/save_record.hpp"

#include <algorithm>

namespace stepkeep {

void SaveRecord::throw_failure() {
  const auto failure = std::exchange(facts_.lock()->failure, nullptr);
  if (!failure) return;
  reporter_.take_failure();  // The caller would hear of it twice, or of an older one next.
  std::rethrow_exception(failure);
}

void SaveRecord::note_attempt(Step step) {
  const auto facts = facts_.lock();
  facts->highest_step = std::max(facts->highest_step, step);
}

Step SaveRecord::note_saving(Step step, bool is_partial) {
  if (is_partial) return facts_.lock()->saved_step;
  note_attempt(step);
  return std::exchange(facts_.lock()->saved_step, step);
}

void SaveRecord::note_failure(std::exception_ptr failure) {
  const auto facts = facts_.lock();
  facts->failure = std::move(failure);
  facts->has_diverged = false;
}

void SaveRecord::note_commit() {
  const auto facts = facts_.lock();
  facts->failure = nullptr;
  facts->has_diverged = false;
}

void SaveRecord::note_divergence(const Error& error) {
  const auto facts = facts_.lock();
  facts->failure = std::make_exception_ptr(error);
  facts->has_diverged = true;
  reporter_.keep_failure(facts->failure);
}

void SaveRecord::note_seconds(double seconds) {
  const auto facts = facts_.lock();
  facts->slowest_seconds = std::max(facts->slowest_seconds, seconds);
}

void SaveRecord::forget_divergence() {
  const auto facts = facts_.lock();
  if (std::exchange(facts->has_diverged, false))
    reporter_.drop_failure(std::exchange(facts->failure, nullptr));
}

void SaveRecord::forget_steps() {
  const auto facts = facts_.lock();
  facts->saved_step = facts->highest_step = -1;
}

}  // namespace stepkeep
