#pragma once

// The NaN guard's rule: a tensor has diverged if it holds more NaN or infinity than it began with.

#include <cstddef>
#include <span>
#include <string>

#include "format/layout.hpp"

namespace stepkeep {

/// `bytes` are whole elements.
NonFinite count_non_finite(DType dtype, std::span<const std::byte> bytes);

/// What the weights of `item` hold now that is no sign of divergence, such as a mask of -inf or
/// 4-bit weights packed into floats. NaN never counts as such in a trainable parameter, nor where
/// it fills a whole tensor other than a buffer.
NonFiniteByName note_non_finite(const CapturedItem& item, std::size_t threads);

/// What is wrong with the first unhealthy one of the item's weights, or an empty string.
std::string find_divergence(const CapturedItem& item, std::size_t threads);

/// Judges the tensors of one file, as their bytes pass by in order.
class HealthCheck {
 public:
  explicit HealthCheck(const FilePlan& file) : file_(file) {}

  /// `tensor` is one of the file's, and `bytes` are its next elements.
  void add(const Tensor& tensor, std::span<const std::byte> bytes);
  /// What is wrong with the first unhealthy tensor, or an empty string.
  [[nodiscard]] const std::string& unhealthy() const { return unhealthy_; }

 private:
  const FilePlan& file_;
  const Tensor* current_ = nullptr;
  NonFinite found_;  ///< In `current_`, so far.
  std::string unhealthy_;
};

}  // namespace stepkeep
