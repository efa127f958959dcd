#include "tensor/samples.hpp"

#include <algorithm>
#include <array>

#include "format/xxh3/functions.hpp"

namespace stepkeep {

std::vector<std::uint64_t> sample_tensors(std::span<const Tensor* const> tensors,
                                          const DeviceCopies& devices) {
  constexpr std::size_t sample_bytes = 256;
  std::vector<std::array<std::byte, sample_bytes>> samples(tensors.size());
  std::vector<DeviceBlock> blocks;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& tensor = *tensors[i];
    const auto bytes = tensor.bytes();
    if (tensor.access || bytes == 0) continue;
    const auto offset = bytes / sample_bytes / 2 * sample_bytes;
    const auto sample = std::span(samples[i]).first(std::min(sample_bytes, bytes));
    if (is_on_accelerator(tensor)) {
      std::ranges::move(devices.copy_out(tensor, offset, sample), std::back_inserter(blocks));
    } else {
      tensor.read(offset, sample);
    }
  }
  DeviceCopies::wait(devices.mark());
  std::ranges::for_each(blocks, &DeviceBlock::to_row_major);

  std::vector<std::uint64_t> digests(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i]->access) digests[i] = xxh3::fastest().hash64(samples[i].data(), sample_bytes);
  }
  return digests;
}

std::vector<std::uint64_t> sample_tensors(std::span<const Tensor* const> tensors) {
  DeviceCopies devices;
  for (const auto* tensor : tensors) devices.follow(*tensor);
  return sample_tensors(tensors, devices);
}

}  // namespace stepkeep
