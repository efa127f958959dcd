#include "policy/shedding.hpp"

#include <algorithm>
#include <ranges>

#include "base/fail.hpp"
#include "format/dtype.hpp"
#include "format/layout.hpp"

namespace stepkeep {
namespace {

std::uint64_t elements_of(const Tensor& tensor) {
  return tensor.bytes() / element_size(tensor.dtype);
}

/// Format 1 has no flag for it, and plain arrays have no role.
bool is_optimizer(const std::string& name, const ItemRecord& record) {
  return record.optimizer || lowercase(name).find("optim") != std::string::npos;
}

}  // namespace

std::vector<const Entry*> to_shed(const History& history, const Retention& rules) {
  if (!rules.keep_full_last) return {};
  const auto count = static_cast<std::size_t>(std::max<std::int64_t>(*rules.keep_full_last, 2));
  std::set<std::pair<std::int64_t, Step>> whole;  // Copies of one step count once.
  std::vector<const Entry*> found;
  for (const auto& entry : std::views::reverse(history)) {
    if (whole.size() < count) {
      if (entry.is_whole()) whole.insert(position_of(entry));
    } else if (!entry.is_exempt() && !entry.is_shed() && position_of(entry) < *whole.begin()) {
      found.push_back(&entry);
    }
  }
  std::ranges::reverse(found);
  return found;
}

std::vector<std::string> training_state_of(
    const Manifest& manifest,
    const std::function<std::vector<Tensor>(const std::string& item)>& tensors_of) {
  constexpr std::uint64_t largest_config = 1 << 20;
  const auto with_weights = items_with_weights(manifest);
  if (with_weights.empty()) return {};
  std::set<std::uint64_t> sizes;  // In elements: of each weight, and of all of an item's in a row.
  for (const auto& name : with_weights) {
    std::uint64_t all = 0;
    for (const auto& tensor : tensors_of(name)) {
      sizes.insert(elements_of(tensor));
      all += elements_of(tensor);
    }
    sizes.insert(all);
  }
  const auto is_like_a_weight = [&](const Tensor& tensor) {
    return is_float(tensor.dtype) && elements_of(tensor) > 1 && sizes.contains(elements_of(tensor));
  };
  const auto stays = [&](const std::string& name, const ItemRecord& record) {
    if (std::ranges::count(with_weights, name) > 0) return true;
    if (is_optimizer(name, record)) return false;
    const auto tensors = tensors_of(name);
    return std::ranges::any_of(tensors, is_like_a_weight) ||
           (record.sharing == Sharing::replicated && record.options.is_null() &&
            total_bytes(tensors) <= largest_config);
  };
  std::vector<std::string> items;
  for (const auto& [name, record] : manifest.items) {
    if (!stays(name, record)) items.push_back(name);
  }
  return items;
}

void require_training_state(const Entry& entry, std::string_view what) {
  if (!entry.is_shed()) return;
  fail(ErrorCode::state_mismatch, "cannot ", what, ' ', entry.path, ": it has shed its ",
       "training state (", join(entry.manifest.shed), "), as keep_full_last asks. Choose a ",
       "whole checkpoint, or start from its weights with load_weights");
}

}  // namespace stepkeep
