#include "save/unchanged_tensors.hpp"

#include "tensor/samples.hpp"

namespace stepkeep {

bool UnchangedTensors::is_enough(const std::vector<const Tensor*>& tensors,
                                 const CapturedItem& item) const {
  std::uint64_t bytes = 0;
  for (const auto* tensor : tensors) bytes += tensor->bytes();
  // Of tiny tensors, the names would cost a save more than the values do.
  return bytes >= least_bytes_ && bytes >= least_bytes_ / 256 * tensors.size() &&
         4 * bytes >= total_bytes(item.state.tensors);
}

void UnchangedTensors::mark(std::vector<CapturedItem>& items, bool has_other_ranks) {
  for (auto& item : items) {
    auto& known = items_[item.name].samples;
    const auto& was_wrong = items_[item.name].was_wrong;
    // Ranks that plan an item's files together must guess alike.
    const bool only_frozen = *was_wrong || (has_other_ranks && item.is_common());
    std::vector<const Tensor*> candidates;
    for (const auto& tensor : item.state.tensors) {
      if (tensor.role == Role::frozen_parameter ||
          !(only_frozen || tensor.access || is_equal_everywhere(tensor)))
        candidates.push_back(&tensor);
    }
    if (!is_enough(candidates, item)) continue;

    std::erase_if(candidates, [&](const Tensor* tensor) {
      const auto found = known.find(tensor->name);
      return found != known.end() && !found->second;
    });
    const auto samples = sample_tensors(candidates);
    std::vector<const Tensor*> unchanged;
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      const auto [before, is_new] = known.try_emplace(candidates[i]->name, samples[i]);
      if (before->second != samples[i]) {
        before->second.reset();
      } else if (!is_new || candidates[i]->role == Role::frozen_parameter) {
        unchanged.push_back(candidates[i]);
      }
    }
    if (!is_enough(unchanged, item)) continue;
    for (const auto* tensor : unchanged) item.unchanged.tensors.insert(tensor->name);
    item.unchanged.was_wrong = was_wrong;
  }
}

}  // namespace stepkeep
