#include "ranks/assignments.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "format/checksums.hpp"
#include "format/dtype.hpp"
#include "format/ties.hpp"

namespace stepkeep {
namespace {

using boost::json::object;

/// Of all that the plan of the files depends on, for either the slices or the other tensors.
std::string digest(const std::vector<Tensor>& tensors, bool of_slices) {
  const auto first = first_of_ties(tensors);
  std::string text;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& tensor = tensors[i];
    if (tensor.slice.has_value() != of_slices) continue;
    text += cat(tensor.name, ' ', describe_type(tensor), format_shape(tensor.shape),
                of_slices ? format_shape(tensor.slice.value_or(Slice{}).offset) : "",
                static_cast<int>(tensor.role), tensors[first[i]].name, '\n');
  }
  return short_digest(text);
}

}  // namespace

Json item_terms(const std::vector<CapturedItem>& items) {
  object terms;
  for (const auto& item : items) {
    object own{{"sharing", to_string(item.sharing)}, {"contract", item.contract}};
    if (item.sharing == Sharing::replicated) {
      own["sliced"] = !item.is_common();
      own["digest of its tensors' names and shapes"] = digest(item.state.tensors, false);
    }
    terms[item.name] = std::move(own);
  }
  return terms;
}

Holdings holdings_of(const std::vector<CapturedItem>& items, const RankInfo& rank_info) {
  Holdings holdings{.position = rank_info.position};
  for (const auto& item : items) {
    if (item.is_common()) continue;
    Holding held{owner_of(item.sharing, rank_info), digest(item.state.tensors, true),
                 item.is_joined() ? digest(item.state.tensors, false) : ""};
    if (item.sharing == Sharing::partitioned)
      held.slices += held.rest + short_digest(dump_json(item.state.value));
    holdings.items[item.name] = std::move(held);
  }
  return holdings;
}

std::string layout_digest(const std::vector<Holdings>& holdings) {
  return sha256(dump_json(boost::json::value_from(holdings)));
}

std::vector<Assignments> assign(const std::vector<Holdings>& holdings) {
  std::vector<Assignments> assigned;
  std::set<int> positions;
  assigned.reserve(holdings.size());
  for (const auto& each : holdings) assigned.push_back({positions.insert(each.position).second});
  for (const auto& [name, of_main] : holdings.front().items) {
    std::vector<Holding> of_item;
    of_item.reserve(holdings.size());
    for (const auto& each : holdings) of_item.push_back(each.items.at(name));
    auto rank = assigned.begin();
    for (const auto& assignment : divide(of_item)) (rank++)->items[name] = assignment;
  }
  return assigned;
}

}  // namespace stepkeep
