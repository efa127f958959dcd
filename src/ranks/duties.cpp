#include "ranks/duties.hpp"

#include <algorithm>

#include "format/checksums.hpp"
#include "format/dtype.hpp"
#include "format/ties.hpp"
#include "text.hpp"

namespace stepkeep {
namespace {

using boost::json::object;

/// Stands among the items, none of which can have this name, for a position as such.
constexpr std::string_view position_key = "the position";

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
  return sha256(text).substr(0, 16);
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

Json encode_holdings(const std::vector<CapturedItem>& items, const Seat& seat) {
  object holdings;
  holdings[position_key] = {seat.position, ""};
  for (const auto& item : items) {
    if (item.is_common()) continue;
    holdings[item.name] = {owner_of(item.sharing, seat), digest(item.state.tensors, true)};
  }
  return holdings;
}

std::vector<Json> assign_duties(const std::vector<Json>& holdings) {
  std::vector<Json> assigned(holdings.size(), object());
  for (const auto& item : holdings.front().as_object()) {
    std::vector<Holding> of_item;
    for (const auto& of_rank : holdings) {
      const auto& holding = of_rank.at(item.key());
      of_item.push_back({holding.at(0).as_int64(), std::string(holding.at(1).as_string())});
    }
    auto rank = assigned.begin();
    for (const auto& [owner, part, parts, writes_the_rest] : divide(of_item)) {
      (rank++)->as_object()[item.key()] = {owner, part ? Json(*part) : Json(), parts,
                                           writes_the_rest};
    }
  }
  return assigned;
}

bool forgets_positions(const std::vector<Json>& holdings, const std::vector<CapturedItem>& items) {
  const auto is_elsewhere = [&](const Json& rank) {
    return rank.at(position_key) != holdings[0].at(position_key);
  };
  return std::ranges::any_of(holdings, is_elsewhere) &&
         std::ranges::none_of(items, [](const CapturedItem& item) {
           return !item.is_common() &&
                  std::ranges::any_of(item.state.tensors, is_parameter, &Tensor::role);
         });
}

void take_duties(std::vector<CapturedItem>& items, const Json& duties) {
  for (auto& item : items) {
    if (item.is_common()) continue;
    const auto& duty = duties.at(item.name);
    item.duty = {.owner = duty.at(0).as_int64(),
                 .part = std::nullopt,
                 .parts = duty.at(2).to_number<std::size_t>(),
                 .writes_the_rest = duty.at(3).as_bool()};
    if (!duty.at(1).is_null()) item.duty.part = duty.at(1).to_number<std::size_t>();
  }
}

bool is_first(Sharing sharing, const Seat& seat, const Json& duties) {
  if (sharing == Sharing::per_position) return !duties.at(position_key).at(1).is_null();
  return sharing == Sharing::per_rank || seat.rank == 0;
}

}  // namespace stepkeep
