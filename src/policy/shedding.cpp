#include "policy/shedding.hpp"

#include <algorithm>
#include <array>
#include <ranges>

#include "base/fail.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

/// Plain arrays have no role, and format 1 records none.
bool is_named_as_training_state(const std::string& item) {
  constexpr auto words =
      std::to_array<std::string_view>({"optimizer", "optimizers", "optim", "opt", "scheduler",
                                       "schedulers", "gradients", "replay"});
  auto name = lowercase(item);
  std::ranges::replace_if(name, [](char c) { return c < 'a' || c > 'z'; }, '_');
  const auto parts = split(name, '_');
  return std::ranges::find_first_of(parts, words) != parts.end();
}

/// As generators and places in the data are.
bool is_a_little_of_each_rank(const ItemRecord& record, const Manifest& manifest) {
  constexpr std::uint64_t most_bytes = 1 << 20;
  return record.sharing == Sharing::per_rank &&
         std::ranges::all_of(record.parts, [&](const ItemPart& part) {
           return part.tensors.empty() || (names::is_tensor_file(part.tensors) &&
                                           manifest.files.at(part.tensors) <= most_bytes);
         });
}

}  // namespace

std::vector<const Entry*> to_shed(const History& history, const Retention& rules) {
  if (!rules.keep_full_last) return {};
  const auto count = static_cast<std::size_t>(std::max<std::int64_t>(*rules.keep_full_last, 2));
  // Of the newer whole ones. Copies of one step count once.
  std::set<std::pair<std::int64_t, Step>> all;
  std::set<std::pair<std::int64_t, Step>> asked_for;
  std::vector<const Entry*> found;
  for (const auto& entry : std::views::reverse(history)) {
    const auto& newer = entry.manifest.is_automatic ? all : asked_for;
    if (newer.size() - newer.count(position_of(entry)) >= count && !entry.is_exempt() &&
        !entry.is_shed())
      found.push_back(&entry);
    if (!entry.is_whole()) continue;
    all.insert(position_of(entry));
    if (!entry.manifest.is_automatic) asked_for.insert(position_of(entry));
  }
  std::ranges::reverse(found);
  return found;
}

std::vector<std::string> training_state_of(const Manifest& manifest) {
  const auto with_weights = items_with_weights(manifest);
  std::vector<std::string> items;
  for (const auto& [name, record] : manifest.items) {
    if (with_weights.empty() || std::ranges::count(with_weights, name) > 0) continue;
    if (record.optimizer || is_named_as_training_state(name) ||
        is_a_little_of_each_rank(record, manifest))
      items.push_back(name);
  }
  return items;
}

void require_training_state(const Entry& entry, std::string_view what) {
  if (!entry.is_shed()) return;
  fail(ErrorCode::state_mismatch, "cannot ", what, ' ', entry.path, ": it has shed its ",
       "training state (", join(entry.manifest.shed), "), as keep_full_last asks. Choose a ",
       "whole checkpoint, or start from its weights with load_weights, in a new dir");
}

}  // namespace stepkeep
