#include "restore/rename.hpp"

#include "base/fail.hpp"

namespace stepkeep {
namespace {

/// An optimizer's tensors keep their names, by which its value refers to them.
void rename_in_optimizer(boost::json::object& value, const Renames& rules,
                         std::set<std::string>& used) {
  for (auto& group : value.at("param_groups").as_array()) {
    for (auto& name : group.at("params").as_array()) {
      if (name.is_string()) name = renamed(name.get_string().c_str(), rules, used);
    }
  }
  for (const auto* key : {"state", "parameter_types"}) {
    auto* entries = value.if_contains(key);
    if (entries == nullptr || !entries->is_object()) continue;
    boost::json::object changed;
    for (auto& entry : entries->get_object())
      changed[renamed(entry.key(), rules, used)] = std::move(entry.value());
    *entries = std::move(changed);
  }
}

}  // namespace

void rename_tensors(std::vector<Tensor>& tensors, const Renames& rules,
                    std::set<std::string>& used) {
  std::set<std::string_view> seen;
  for (auto& tensor : tensors) {
    tensor.name = renamed(std::move(tensor.name), rules, used);
    if (!seen.insert(tensor.name).second) {
      fail(ErrorCode::invalid_use, "rename gives two tensors the name ", quote(tensor.name));
    }
  }
}

void rename_item(State& saved, const ItemRecord& record, const Renames& rules,
                 std::set<std::string>& used) {
  if (rules.empty()) return;
  auto* value = saved.value.if_object();
  if (value != nullptr && value->contains("param_groups")) {
    with_context("renaming", ErrorCode::state_mismatch,
                 [&] { rename_in_optimizer(*value, rules, used); });
  } else if (record.weights) {
    rename_tensors(saved.tensors, rules, used);
  }
}

void warn_of_unused(const Renames& rules, const std::set<std::string>& used, const Warn& warn) {
  for (const auto& [from, to] : rules) {
    if (used.contains(from)) continue;
    warn(cat("rename: the ", from.find('*') == std::string::npos ? "prefix " : "pattern ",
             quote(from), " applies to no saved tensor"));
  }
}

}  // namespace stepkeep
