#include "run/items.hpp"

#include <algorithm>
#include <unordered_set>

#include "fail.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "format/safetensors.hpp"
#include "transfer/accelerator.hpp"
#include "transfer/tensor_bytes.hpp"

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
  if (is_on_accelerator(tensor) && can_copy_cuda()) {
    if (!is_packed(tensor)) refuse(ErrorCode::unsupported, "it has gaps, and no TensorAccess");
  } else if (tensor.device.kind != Device::Kind::cpu) {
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

/// Leaves those in `unique`, and adds the trainable ones to it. Returns whether any was left out.
bool leave_out_frozen(std::vector<Tensor>& tensors, std::set<std::string>& unique) {
  for (const auto& tensor : tensors) {
    if (tensor.role == Role::parameter) unique.insert(tensor.name);
  }
  return std::erase_if(tensors, [&](const Tensor& tensor) {
           return tensor.role == Role::frozen_parameter && !unique.contains(tensor.name);
         }) > 0;
}

Json contract_of_one(const std::string& name, Stateful& item) {
  return with_context(item_label(name), ErrorCode::callback_failed,
                      [&] { return item.contract(); });
}

}  // namespace

void require_usable(const std::vector<Tensor>& tensors) {
  if (tensors.size() > limits::tensors_per_item) {
    fail(ErrorCode::unsupported, "it has more than ", limits::tensors_per_item, " tensors");
  }
  std::unordered_set<std::string_view> seen;
  for (const auto& tensor : tensors) {
    safetensors::require_storable(tensor);
    require_reachable(tensor);
    if (!seen.insert(tensor.name).second) {
      fail(ErrorCode::invalid_use, "two tensors have the name ", quote(tensor.name));
    }
  }
}

void Items::add(const std::string& name, std::shared_ptr<Stateful> state,
                std::optional<Sharing> sharing) {
  if (state) {
    const auto value = capture_one(name, *state).value;
    with_context(item_label(name), ErrorCode::unsupported, [&] { dump_json(value); });
    if (!sharing) sharing = state->sharing();
  }
  insert({.name = name,
          .state = std::move(state),
          .writer = {},
          .sharing = sharing.value_or(Sharing::replicated)});
}

void Items::add_writer(const std::string& name, FileWriter writer, Sharing sharing) {
  insert({.name = name, .state = {}, .writer = std::move(writer), .sharing = sharing});
}

void Items::insert(Item item) {
  auto problem = names::item_name_problem(item.name);
  if (find(item.name) != nullptr) problem = "that name is tracked already";
  if (!item.state && !item.writer) problem = "it is null";
  if (!problem.empty()) {
    fail(ErrorCode::invalid_use, "cannot track ", quote(item.name), ": ", problem);
  }
  items_.push_back(std::move(item));
}

const Items::Item* Items::find(const std::string& name) const {
  const auto found = std::ranges::find(items_, name, &Item::name);
  return found == items_.end() ? nullptr : &*found;
}

std::string Items::list_names() const {
  std::vector<std::string> all;
  all.reserve(items_.size());
  for (const auto& item : items_) all.push_back(item.name);
  return all.empty() ? "nothing is tracked" : cat("tracked are ", join(all));
}

Stateful& Items::at(const std::string& name) const {
  const auto* item = find(name);
  if (item == nullptr || !item->state) {
    fail(ErrorCode::invalid_use, quote(name), " is no tracked state; ", list_names());
  }
  return *item->state;
}

void Items::require_valid(const Scope& scope) const {
  for (const auto& name : scope.skip) {
    if (find(name) != nullptr) continue;
    fail(ErrorCode::invalid_setting, "skip names ", quote(name), ", but ", list_names());
  }
  if (std::ranges::none_of(items_, [&](const Item& item) { return scope.covers(item.name); })) {
    fail(ErrorCode::invalid_use, "there is no state to save or restore: ",
         items_.empty() ? "call track first" : "every item is skipped");
  }
}

std::vector<CapturedItem> Items::capture(const Scope& scope) {
  std::vector<CapturedItem> captured;
  for (const auto& [name, state, writer, sharing] : items_) {
    if (!state || !scope.covers(name)) continue;
    auto& item = captured.emplace_back(CapturedItem{.name = name,
                                                    .state = capture_one(name, *state),
                                                    .contract = contract_of_one(name, *state),
                                                    .sharing = sharing});
    if (scope.trainable_only)
      item.trainable_only = leave_out_frozen(item.state.tensors, unique_[name]);
  }
  return captured;
}

void Items::note_restored(const std::string& name, const State& saved) {
  for (const auto& tensor : saved.tensors) unique_[name].insert(tensor.name);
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
    if (scope.covers(item.name)) (item.state ? needs.items : needs.writers).push_back(item.name);
  }
  return needs;
}

std::map<std::string, Json> Items::contracts(const Scope& scope) const {
  std::map<std::string, Json> contracts;
  for (const auto& name : needs(scope).items) contracts[name] = contract_of_one(name, at(name));
  return contracts;
}

}  // namespace stepkeep
