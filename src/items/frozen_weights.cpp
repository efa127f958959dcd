#include "items/frozen_weights.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "format/checksums.hpp"
#include "format/layout.hpp"
#include "tensor/digest.hpp"
#include "tensor/samples.hpp"

namespace stepkeep {
namespace {

std::vector<const Tensor*> pointers_to(const std::vector<Tensor>& tensors) {
  std::vector<const Tensor*> pointers;
  pointers.reserve(tensors.size());
  for (const auto& tensor : tensors) pointers.push_back(&tensor);
  return pointers;
}

}  // namespace

void LeftOutWeights::add(Tensor live, StartingWeight start) {
  live_.push_back(std::move(live));
  starts_.push_back(std::move(start));
}

bool LeftOutWeights::can_be_checked_later() const {
  constexpr std::uint64_t hashed_in_a_millisecond = 16 << 20;
  return total_bytes(live_) > hashed_in_a_millisecond &&
         std::ranges::all_of(live_, [](const Tensor& each) { return each.owner && !each.access; });
}

bool LeftOutWeights::samples_have_changed() {
  const auto samples = sample_tensors(pointers_to(live_));
  // From now on nothing touches the trainer's stream, on which it may be capturing a graph.
  for (auto& tensor : live_) {
    if (is_on_accelerator(tensor)) tensor.device = accelerator()->copy_stream(tensor.device.index);
  }
  return !std::ranges::equal(samples, starts_, {}, {}, &StartingWeight::sample);
}

bool LeftOutWeights::have_changed(std::size_t threads) const {
  return !std::ranges::equal(digest_tensors(live_, threads), starts_, {}, {},
                             &StartingWeight::digest);
}

FrozenWeights::FrozenWeights(std::vector<Tensor> live, std::size_t threads) {
  std::erase_if(live, [](const Tensor& each) { return each.role != Role::frozen_parameter; });
  auto digests = digest_tensors(live, threads);
  const auto samples = sample_tensors(pointers_to(live));
  for (std::size_t i = 0; i < live.size(); ++i)
    starts_[live[i].name] = {std::move(digests[i]), samples[i]};
}

std::vector<std::string> FrozenWeights::changed(std::vector<Tensor> live,
                                                std::size_t threads) const {
  const auto now = FrozenWeights(leave_out(live), threads).starts_;
  std::vector<std::string> names;
  for (const auto& [name, start] : starts_) {
    if (!now.contains(name) || now.at(name).digest != start.digest) names.push_back(name);
  }
  return names;
}

std::vector<Tensor> FrozenWeights::leave_out(std::vector<Tensor>& tensors) const {
  const auto left_out = std::ranges::stable_partition(tensors, [&](const Tensor& each) {
    return each.role != Role::frozen_parameter || !starts_.contains(each.name);
  });
  std::vector taken(std::make_move_iterator(left_out.begin()),
                    std::make_move_iterator(left_out.end()));
  tensors.erase(left_out.begin(), left_out.end());
  return taken;
}

Fingerprint FrozenWeights::fingerprint(const std::vector<Tensor>& left_out,
                                       std::int64_t owner) const {
  constexpr std::size_t digits = 16;
  auto sorted = pointers_to(left_out);
  std::ranges::sort(sorted, {}, &Tensor::name);
  std::string slices;
  std::string values;
  for (const auto* tensor : sorted) {
    if (tensor->slice) slices += format_shape(tensor->slice->offset) + format_shape(tensor->shape);
    values.append(tensor->name).append(" ").append(starts_.at(tensor->name).digest).append("\n");
  }
  return {.layout = slices.empty() ? cat(owner) : cat(owner, ':', sha256(slices).substr(0, digits)),
          .digest = total_bytes(left_out) == 0 ? "" : sha256(values).substr(0, digits)};
}

bool FrozenWeights::hand_over(std::vector<Tensor> left_out, LeftOutWeights& all) const {
  for (auto& tensor : left_out) {
    auto start = starts_.at(tensor.name);
    all.add(std::move(tensor), std::move(start));
  }
  return left_out.size() == starts_.size();
}

}  // namespace stepkeep
