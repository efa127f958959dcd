#pragma once

// The seam to CUDA. Each method is about one driver call, is safe from any thread, and throws
// Error{io}.

#include <cstddef>
#include <memory>
#include <span>

#include "stepkeep/tensor.hpp"

namespace stepkeep {

class Accelerator {
 public:
  /// A point in a stream's work: an event.
  using Mark = std::shared_ptr<void>;

  virtual ~Accelerator() = default;

  /// Lets every device copy to and from `memory` without the host, until the result is destroyed.
  virtual std::shared_ptr<void> pin(int device, std::span<std::byte> memory) = 0;
  /// stepkeep's own stream on that device, which waits for no other unless it is told to.
  virtual Device copy_stream(int device) = 0;

  // These add to a stream's work, and return at once.
  virtual Mark mark(const Device& stream) = 0;
  virtual void make_wait(const Device& stream, const Mark& mark) = 0;
  virtual void copy_out(const Device& stream, const std::byte* from, std::span<std::byte> to) = 0;
  virtual void copy_in(const Device& stream, std::span<const std::byte> from, std::byte* to) = 0;

  /// Blocks this thread until the stream has reached `mark`.
  virtual void wait(const Mark& mark) = 0;
};

/// The CUDA driver. Null if this build has no CUDA part, or this machine has no driver or device.
Accelerator* load_cuda_driver();

/// The driver, loaded at first use, or else what `use_accelerator` was last given. May be null.
Accelerator* accelerator();
/// For tests. Null goes back to the driver.
void use_accelerator(Accelerator* stand_in);

/// Whether it is for the Accelerator to copy this tensor.
inline bool is_on_accelerator(const Tensor& tensor) {
  return tensor.device.kind == Device::Kind::cuda && !tensor.access;
}

}  // namespace stepkeep
