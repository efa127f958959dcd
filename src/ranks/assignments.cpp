#include "ranks/assignments.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "format/checksums.hpp"
#include "format/dtype.hpp"
#include "format/ties.hpp"

namespace stepkeep {
namespace {

using boost::json::object;

bool is_slice(const Tensor& tensor) { return tensor.slice.has_value(); }
bool is_no_slice(const Tensor& tensor) { return !tensor.slice; }
bool is_whole_and_equal(const Tensor& tensor) {
  return !tensor.slice && is_equal_everywhere(tensor);
}
bool may_differ_by_rank(const Tensor& tensor) { return !is_equal_everywhere(tensor); }

/// Of all that the plan of the files depends on, for the tensors that are `wanted`.
std::string digest(const std::vector<Tensor>& tensors, bool (*wanted)(const Tensor&)) {
  const auto first = first_of_ties(tensors);
  std::string text;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& tensor = tensors[i];
    if (!wanted(tensor)) continue;
    text += cat(tensor.name, ' ', describe_type(tensor), format_shape(tensor.shape),
                tensor.slice ? format_shape(tensor.slice->offset) : "",
                static_cast<int>(tensor.role), tensors[first[i]].name, '\n');
  }
  return short_digest(text);
}

std::string digest(const std::set<std::string>& names) {
  std::string text;
  for (const auto& name : names) text += name + '\n';
  return short_digest(text);
}

std::set<std::string> unlike_items(const std::vector<Holdings>& holdings) {
  std::vector<std::pair<std::string, std::string>> odd;
  for (const auto& each : holdings)
    std::ranges::set_symmetric_difference(each.shapes, holdings[0].shapes, std::back_inserter(odd));
  const auto names = std::views::keys(odd);
  return {names.begin(), names.end()};
}

}  // namespace

Json item_terms(const std::vector<CapturedItem>& items) {
  object terms;
  for (const auto& item : items) {
    object own{{"sharing", to_string(item.sharing)}, {"contract", item.contract}};
    if (item.sharing == Sharing::replicated) {
      own["sliced"] = !item.is_common();
      own["digest of its tensors' names and shapes"] =
          digest(item.state.tensors, is_whole_and_equal);
    }
    terms[item.name] = std::move(own);
  }
  return terms;
}

Holdings holdings_of(const std::vector<CapturedItem>& items, const RankInfo& rank_info) {
  Holdings holdings{.position = rank_info.position};
  for (const auto& item : items) {
    if (item.is_common()) {
      if (item.is_worth_dividing())
        holdings.shapes[item.name] =
            digest(item.state.tensors, may_differ_by_rank) + digest(item.unchanged);
      continue;
    }
    Holding held{owner_of(item.sharing, rank_info), digest(item.state.tensors, is_slice),
                 item.is_joined() ? digest(item.state.tensors, is_no_slice) : ""};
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
  const auto unlike = unlike_items(holdings);
  for (const auto& each : holdings) {
    assigned.push_back(
        {.is_first_of_position = positions.insert(each.position).second, .unlike = unlike});
  }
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
