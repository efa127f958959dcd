#include "format/ties.hpp"

#include <algorithm>
#include <map>
#include <tuple>

namespace stepkeep {
namespace {

/// Strides in one spelling: filled in if absent, and zero where they do not matter.
Shape significant_strides(const Tensor& tensor) {
  Shape strides(tensor.shape.size());
  std::int64_t packed = 1;
  for (auto i = strides.size(); i-- > 0; packed *= tensor.shape[i]) {
    if (tensor.shape[i] > 1) strides[i] = tensor.strides.empty() ? packed : tensor.strides[i];
  }
  return strides;
}

/// What two tensors at one address must also share.
auto view_of(const Tensor& tensor) {
  return std::tuple(tensor.access != nullptr, tensor.device.kind, tensor.device.index, tensor.dtype,
                    tensor.shape, significant_strides(tensor), tensor.slice);
}

}  // namespace

std::vector<std::size_t> first_of_ties(std::span<const Tensor> tensors) {
  std::vector<std::size_t> firsts(tensors.size());
  std::vector<std::pair<std::uintptr_t, std::size_t>> by_address;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& tensor = tensors[firsts[i] = i];
    const void* address = tensor.data != nullptr ? tensor.data : tensor.access.get();
    if (tensor.bytes() > 0) by_address.emplace_back(reinterpret_cast<std::uintptr_t>(address), i);
  }
  std::ranges::sort(by_address);
  std::map<decltype(view_of({})), std::size_t> views;  // At the current address.
  for (std::size_t i = 1; i < by_address.size(); ++i) {
    const auto [address, index] = by_address[i];
    const auto [address_before, before] = by_address[i - 1];
    if (address != address_before) {
      views.clear();
      continue;
    }
    if (views.empty()) views.emplace(view_of(tensors[before]), before);
    firsts[index] = views.emplace(view_of(tensors[index]), index).first->second;
  }
  return firsts;
}

}  // namespace stepkeep
