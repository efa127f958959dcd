#include "items/frozen_weights.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "format/checksums.hpp"
#include "format/layout.hpp"
#include "tensor/digest.hpp"

namespace stepkeep {

FrozenWeights::FrozenWeights(std::vector<Tensor> live, std::size_t threads) {
  std::erase_if(live, [](const Tensor& each) { return each.role != Role::frozen_parameter; });
  auto digests = digest_tensors(live, threads);
  for (std::size_t i = 0; i < live.size(); ++i) digests_[live[i].name] = std::move(digests[i]);
}

std::vector<std::string> FrozenWeights::changed(std::vector<Tensor> live,
                                                std::size_t threads) const {
  const auto now = FrozenWeights(leave_out(live), threads).digests_;
  std::vector<std::string> names;
  for (const auto& [name, digest] : digests_) {
    if (!now.contains(name) || now.at(name) != digest) names.push_back(name);
  }
  return names;
}

std::vector<Tensor> FrozenWeights::leave_out(std::vector<Tensor>& tensors) const {
  const auto left_out = std::ranges::stable_partition(tensors, [&](const Tensor& each) {
    return each.role != Role::frozen_parameter || !digests_.contains(each.name);
  });
  std::vector taken(std::make_move_iterator(left_out.begin()),
                    std::make_move_iterator(left_out.end()));
  tensors.erase(left_out.begin(), left_out.end());
  return taken;
}

Fingerprint FrozenWeights::fingerprint(std::vector<Tensor> left_out, std::int64_t owner) const {
  constexpr std::size_t digits = 16;
  std::ranges::sort(left_out, {}, &Tensor::name);
  std::string slices;
  std::string values;
  for (const auto& tensor : left_out) {
    if (tensor.slice) slices += format_shape(tensor.slice->offset) + format_shape(tensor.shape);
    values += cat(tensor.name, ' ', digests_.at(tensor.name), '\n');
  }
  return {.layout = slices.empty() ? cat(owner) : cat(owner, ':', sha256(slices).substr(0, digits)),
          .digest = total_bytes(left_out) == 0 ? "" : sha256(values).substr(0, digits)};
}

}  // namespace stepkeep
