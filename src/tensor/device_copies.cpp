#include "tensor/device_copies.hpp"

#include <algorithm>

#include "io/disk.hpp"

namespace stepkeep {

DeviceCopies::~DeviceCopies() {
  best_effort([&] { wait(mark()); });
}

void DeviceCopies::follow(const Tensor& tensor) {
  const auto& trainer = tensor.device;
  const auto is_same = [&](const Device& other) {
    return other.index == trainer.index && other.stream == trainer.stream;
  };
  if (!is_on_accelerator(tensor) || tensor.bytes() == 0) return;
  if (std::ranges::any_of(trainer_streams_, is_same)) return;
  auto& cuda = *accelerator();
  const auto& ours = copy_streams_[trainer.index] = cuda.copy_stream(trainer.index);
  cuda.make_wait(ours, cuda.mark(trainer));
  trainer_streams_.push_back(trainer);
}

void DeviceCopies::copy_out(const Tensor& tensor, std::size_t offset,
                            std::span<std::byte> to) const {
  accelerator()->copy_out(copy_streams_.at(tensor.device.index),
                          static_cast<const std::byte*>(tensor.data) + offset, to);
}

void DeviceCopies::copy_in(const Tensor& tensor, std::size_t offset,
                           std::span<const std::byte> from) const {
  accelerator()->copy_in(copy_streams_.at(tensor.device.index), from,
                         static_cast<std::byte*>(tensor.data) + offset);
}

DeviceCopies::Marks DeviceCopies::mark() const {
  Marks marks;
  for (const auto& [index, stream] : copy_streams_) marks.push_back(accelerator()->mark(stream));
  return marks;
}

void DeviceCopies::wait(const Marks& marks) {
  for (const auto& mark : marks) accelerator()->wait(mark);
}

void DeviceCopies::hold_back_trainer() const {
  for (const auto& trainer : trainer_streams_) {
    accelerator()->make_wait(trainer, accelerator()->mark(copy_streams_.at(trainer.index)));
  }
}

}  // namespace stepkeep
