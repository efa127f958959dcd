#pragma once

#include <ATen/record_function.h>

#include <optional>
#include <string>

#include "stepkeep/stateful.hpp"

namespace stepkeep::libtorch {

/// Notices torch's own RandomSampler, which no item can reach inside its loader. It shows by its
/// call of `randperm` in a run's first step. An augmentation would make that call in the second
/// too.
class ShuffleWatch {
 public:
  ShuffleWatch() = default;
  ~ShuffleWatch() { stop(); }
  ShuffleWatch(const ShuffleWatch&) = delete;
  ShuffleWatch& operator=(const ShuffleWatch&) = delete;

  /// Watches this thread's operators from the start to the second step.
  std::string warning_at(Stage stage);

 private:
  void stop();

  std::optional<at::CallbackHandle> handle_;
  std::size_t calls_at_start_ = 0;
  std::size_t calls_at_first_step_ = 0;
};

}  // namespace stepkeep::libtorch
