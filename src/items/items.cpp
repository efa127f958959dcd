#include "items/items.hpp"

#include <algorithm>
#include <boost/unordered/unordered_flat_set.hpp>
#include <span>

#include "base/fail.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "format/safetensors.hpp"
#include "io/accelerator.hpp"
#include "tensor/health.hpp"
#include "tensor/tensor_bytes.hpp"

namespace stepkeep {
namespace {

void require_reachable(const Tensor& tensor) {
  const auto refuse = [&](ErrorCode code, std::string_view cause) {
    fail(code, "cannot store the tensor ", quote(tensor.name), ": ", cause);
  };
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
    refuse(ErrorCode::invalid_use, "its strides and its shape differ in length");
  }
  if (tensor.access || tensor.bytes() == 0) return;
  if (tensor.data == nullptr) refuse(ErrorCode::invalid_use, "it has no data");
  if (tensor.device.kind != Device::Kind::cpu && !(is_on_accelerator(tensor) && can_copy_cuda())) {
    refuse(ErrorCode::unsupported, "it is not in host memory, and has no TensorAccess");
  }
}

State capture_one(const std::string& name, Stateful& item) {
  return with_context(item_label(name), ErrorCode::callback_failed, [&] {
    auto state = item.capture();
    require_usable(state.tensors);
    return state;
  });
}

NonFiniteByName non_finite_of(const CapturedItem& item, std::size_t threads) {
  return with_context(item_label(item.name), ErrorCode::callback_failed,
                      [&] { return note_non_finite(item, threads); });
}

Json contract_of_one(const std::string& name, Stateful& item) {
  return with_context(item_label(name), ErrorCode::callback_failed,
                      [&] { return item.contract(); });
}

Json identity_of_one(const std::string& name, Stateful& item) {
  return with_context(item_label(name), ErrorCode::callback_failed,
                      [&] { return item.identity(); });
}

}  // namespace

void require_usable(const std::vector<Tensor>& tensors) {
  if (tensors.size() > limits::tensors_per_item) {
    fail(ErrorCode::unsupported, "it has more than ", limits::tensors_per_item, " tensors");
  }
  boost::unordered_flat_set<std::string_view> seen(tensors.size());
  for (const auto& tensor : tensors) {
    safetensors::require_storable(tensor);
    require_reachable(tensor);
    if (!seen.insert(tensor.name).second) {
      fail(ErrorCode::invalid_use, "two tensors have the name ", quote(tensor.name));
    }
  }
}

void Items::add(const std::string& name, std::shared_ptr<Stateful> state,
                std::optional<Sharing> sharing, const Scope& scope, std::size_t threads) {
  Item item{.name = name, .state = std::move(state), .writer = {}, .sharing = Sharing::replicated};
  std::optional<FrozenWeights> frozen;
  std::vector<NamedItem> companions;
  if (item.state) {
    CapturedItem live{.name = name, .state = {}};
    if (live.is_model()) item.state->tracked_as_model();
    live.state = capture_one(name, *item.state);
    with_context(item_label(name), ErrorCode::unsupported, [&] { dump_json(live.state.value); });
    item.sharing = sharing ? *sharing : item.state->sharing();
    companions = item.state->companion_items();
    item.is_optional = item.state->is_optional();
    item.options = item.state->options();
    if (!item.options.values.empty()) item.options_in_effect = item.options.values;
    item.non_finite_at_start = non_finite_of(live, threads);
    if (scope.trainable_only) frozen.emplace(live.state.tensors, threads);
  }
  insert(std::move(item));
  if (frozen) frozen_.insert_or_assign(name, std::move(*frozen));
  for (auto& companion : companions) {
    if (contains(companion.name)) continue;
    add(companion.name, std::move(companion.item), {}, {}, threads);
    existing(companion.name).is_companion = true;
  }
}

void Items::add_writer(const std::string& name, FileWriter writer, Sharing sharing) {
  insert({.name = name, .state = {}, .writer = std::move(writer), .sharing = sharing});
}

void Items::insert(Item item) {
  auto problem =
      item.writer ? names::writer_name_problem(item.name) : names::item_name_problem(item.name);
  for (const auto& other : item.writer ? std::span(items_) : std::span<Item>()) {
    const bool is_nested =
        other.name.starts_with(item.name + '/') || item.name.starts_with(other.name + '/');
    if (other.writer && is_nested) {
      problem = cat("its folder would overlap that of ", quote(other.name));
    }
  }
  const auto* holder = find(item.name);
  if (holder != nullptr && !holder->is_companion) problem = "that name is tracked already";
  if (!item.state && !item.writer) problem = "it is null";
  if (!problem.empty()) {
    fail(ErrorCode::invalid_use, "cannot track ", quote(item.name), ": ", problem);
  }
  if (holder != nullptr) {
    std::erase_if(items_, [&](const Item& each) { return each.name == item.name; });
    for (std::size_t place = 0; const auto& each : items_) places_[each.name] = place++;
  }
  places_[item.name] = items_.size();
  items_.push_back(std::move(item));
}

const Items::Item* Items::find(const std::string& name) const {
  const auto found = places_.find(name);
  return found == places_.end() ? nullptr : &items_[found->second];
}

std::string Items::list_names() const {
  std::vector<std::string> all;
  all.reserve(items_.size());
  for (const auto& item : items_) {
    if (!item.is_optional) all.push_back(item.name);
  }
  return all.empty() ? "nothing is tracked" : cat("the tracked items are ", join(all));
}

Stateful& Items::at(const std::string& name) const {
  const auto* item = find(name);
  if (item == nullptr || !item->state) {
    fail(ErrorCode::invalid_use, quote(name), " is not a tracked item; ", list_names());
  }
  return *item->state;
}

void Items::require_valid(const Scope& scope, const Manifest& source) const {
  for (const auto& name : scope.skip) {
    // The path of an attribute, as in "trainer._cache", is for an adapter to check.
    if (name.find_first_of(".[") != std::string::npos || name == untracked_loader) continue;
    if (contains(name) || given_up_.contains(name) || source.items.contains(name) ||
        std::ranges::count(source.skipped, name) > 0)
      continue;
    fail(ErrorCode::invalid_setting, "skip names ", quote(name), ", but ", list_names());
  }
  require_some(scope);
}

std::vector<std::string> Items::dropped(const Scope& scope, const Manifest& source) const {
  std::vector<std::string> labels;
  for (const auto& [name, record] : source.items) {
    if (!contains(name) && scope.covers(name)) labels.push_back(item_label(name));
  }
  return labels;
}

void Items::give_up_untracked(const Scope& scope) {
  for (const auto& name : scope.skip) {
    if (!contains(name)) given_up_.insert(name);
  }
}

std::vector<std::string> Items::skipped(const Scope& scope) const {
  auto names = scope.skip;
  std::ranges::copy_if(given_up_, std::back_inserter(names), [&](const std::string& name) {
    return scope.covers(name) && !contains(name);
  });
  return names;
}

void Items::require_some(const Scope& scope) const {
  if (std::ranges::none_of(items_, [&](const Item& item) {
        return !item.is_companion && !item.is_optional && scope.covers(item.name);
      })) {
    fail(ErrorCode::invalid_use, "there is no state to save or restore: ",
         items_.empty() ? "call track first" : "every item is skipped");
  }
}

std::vector<CapturedItem> Items::capture(const Scope& scope, const RankInfo& rank_info) const {
  std::vector<CapturedItem> captured;
  for (const auto& tracked : items_) {
    const auto& name = tracked.name;
    if (!tracked.state || !scope.covers(name)) continue;
    auto& item =
        captured.emplace_back(CapturedItem{.name = name,
                                           .state = capture_one(name, *tracked.state),
                                           .contract = contract_of_one(name, *tracked.state),
                                           .identity = identity_of_one(name, *tracked.state),
                                           .options = tracked.options_in_effect,
                                           .is_optional = tracked.is_optional,
                                           .sharing = tracked.sharing,
                                           .non_finite_at_start = tracked.non_finite_at_start});
    if (!scope.trainable_only || !frozen_.contains(name)) continue;
    item.left_out = frozen_.at(name).leave_out(item.state.tensors);
    item.trainable_only = !item.left_out.empty();
    auto [layout, digest] =
        frozen_.at(name).fingerprint(item.left_out, owner_of(item.sharing, rank_info));
    if (!digest.empty()) item.frozen_weights.emplace(std::move(layout), std::move(digest));
  }
  return captured;
}

void Items::note_non_finite(const std::string& name, std::size_t threads) {
  const CapturedItem item{.name = name, .state = capture_one(name, at(name))};
  existing(name).non_finite_at_start = non_finite_of(item, threads);
}

void Items::note_starting_weights(const std::string& name, std::size_t threads) {
  frozen_.insert_or_assign(name, FrozenWeights(capture_one(name, at(name)).tensors, threads));
}

void Items::note_starting_weights(std::size_t threads) {
  for (const auto& name : names({})) note_starting_weights(name, threads);
}

std::optional<LeftOutWeights> Items::take_left_out(std::vector<CapturedItem>& captured) const {
  LeftOutWeights all;
  for (auto& item : captured) {
    const auto frozen = frozen_.find(item.name);
    if (frozen == frozen_.end() || !frozen->second.hand_over(std::exchange(item.left_out, {}), all))
      return std::nullopt;
  }
  return all;
}

Items::WeightNames Items::changed_weights(const Scope& scope, std::size_t threads) {
  WeightNames changed;
  for (const auto& name : names(scope)) {
    if (!frozen_.contains(name)) {
      note_starting_weights(name, threads);
      continue;
    }
    for (auto& tensor : frozen_.at(name).changed(capture_one(name, at(name)).tensors, threads)) {
      changed.insert({name, std::move(tensor)});
    }
  }
  return changed;
}

/// A slice that has changed on one rank must be saved by all, or its tensor would have a hole.
void Items::keep_changed_weights(const Scope& scope, Coordinator& ranks) {
  if (!scope.trainable_only) return;
  const auto report = [&] { return changed_weights(scope, ranks.threads()); };
  const auto changed = ranks.gather({"a save"}, report, [](auto of_ranks) {
    WeightNames all;
    for (auto& each : of_ranks) all.merge(each);
    return all;
  });
  for (const auto& [name, tensor] : changed) {
    if (frozen_.contains(name)) frozen_.at(name).always_save(tensor);
  }
}

Fingerprint Items::fingerprint(const std::string& name, const std::vector<std::string>& left_out,
                               const RankInfo& rank_info, bool may_have_changed,
                               std::size_t threads) const {
  const boost::unordered_flat_set<std::string_view> wanted(left_out.begin(), left_out.end());
  auto live = capture_one(name, at(name)).tensors;
  std::erase_if(live, [&](const Tensor& each) { return !wanted.contains(each.name); });
  const auto weights =
      may_have_changed || !frozen_.contains(name) ? FrozenWeights(live, threads) : frozen_.at(name);
  return weights.fingerprint(weights.leave_out(live), owner_of(find(name)->sharing, rank_info));
}

std::vector<std::string> Items::warnings(const Scope& scope, Stage stage) const {
  std::vector<std::string> all;
  for (const auto& name : names(scope)) {
    const auto warning = with_context(item_label(name), ErrorCode::callback_failed,
                                      [&] { return at(name).warning_at(stage); });
    if (!warning.empty()) all.push_back(cat(item_label(name), ": ", warning));
  }
  return all;
}

std::optional<UntrackedOrder> Items::untracked_order(Stage stage) const {
  std::optional<UntrackedOrder> first;
  for (const auto& item : items_) {
    auto order = item.state ? item.state->untracked_order(stage) : std::nullopt;
    if (!first) first = std::move(order);
  }
  return first;
}

bool Items::holds_data_place(const Scope& scope) const {
  return std::ranges::any_of(items_, [&](const Item& item) {
    return item.state && scope.covers(item.name) && item.state->holds_data_place();
  });
}

std::vector<std::string> Items::names(const Scope& scope) const {
  std::vector<std::string> all;
  for (const auto& item : items_) {
    if (item.state && scope.covers(item.name)) all.push_back(item.name);
  }
  return all;
}

std::vector<Items::Writer> Items::writers(const Scope& scope) const {
  std::vector<Writer> writers;
  for (const auto& item : items_) {
    if (!item.writer || !scope.covers(item.name)) continue;
    const auto write = [&item](const Path& folder) {
      with_context(item_label(item.name), ErrorCode::callback_failed, [&] { item.writer(folder); });
    };
    writers.push_back({write, item.sharing});
  }
  return writers;
}

std::map<std::string, Sharing> Items::sharing(const Scope& scope) const {
  std::map<std::string, Sharing> sharing;
  for (const auto& item : items_) {
    if (item.state && scope.covers(item.name)) sharing[item.name] = item.sharing;
  }
  return sharing;
}

Needs Items::needs(const Scope& scope) const {
  Needs needs{.trainable_only = scope.trainable_only};
  for (const auto& item : items_) {
    if (item.is_companion || item.is_optional || !scope.covers(item.name)) continue;
    (item.state ? needs.items : needs.writers).push_back(item.name);
  }
  return needs;
}

std::map<std::string, Json> Items::contracts(const Scope& scope) const {
  std::map<std::string, Json> contracts;
  for (const auto& name : names(scope)) contracts[name] = contract_of_one(name, at(name));
  return contracts;
}

std::map<std::string, Json> Items::identities(const Scope& scope) const {
  std::map<std::string, Json> identities;
  for (const auto& name : names(scope)) identities[name] = identity_of_one(name, at(name));
  return identities;
}

std::map<std::string, ItemOptions> Items::options() const {
  std::map<std::string, ItemOptions> options;
  for (const auto& item : items_) {
    if (item.state) options[item.name] = item.options;
  }
  return options;
}

void Items::note_restored_options(const std::string& name, Json values) {
  existing(name).options_in_effect = std::move(values);
}

}  // namespace stepkeep
