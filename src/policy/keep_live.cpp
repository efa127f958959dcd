#include "policy/keep_live.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "policy/contract.hpp"

namespace stepkeep {
namespace {

std::string key_of(const std::string& item, std::string_view option) {
  return option == item ? item : cat(item, '.', option);
}

bool sets_the_rate(std::string_view option) { return option == "lr" || option == "scheduler"; }

bool is_unknown(std::string_view shown) { return shown == "absent" || shown == "null"; }

/// A schedule is computed from its optimizer's rate, and sets it.
void keep_rates_together(const std::map<std::string, ItemOptions>& items,
                         std::map<std::string, std::set<std::string>>& kept) {
  std::set<const void*> optimizers;
  for (const auto& [name, options] : items) {
    if (std::ranges::any_of(kept[name], sets_the_rate)) optimizers.insert(options.optimizer);
  }
  for (const auto& [name, options] : items) {
    if (options.optimizer == nullptr || !optimizers.contains(options.optimizer)) continue;
    for (const auto& option : options.values) {
      if (sets_the_rate(option.key())) kept[name].emplace(option.key());
    }
  }
}

}  // namespace

std::map<std::string, std::set<std::string>> kept_options(
    const std::map<std::string, ItemOptions>& items, const std::vector<std::string>& keys) {
  std::map<std::string, std::set<std::string>> kept;
  for (const auto& key : keys) {
    for (const auto& item : items) {
      const auto& name = item.first;
      const auto keep_if = [&](std::string_view option, bool along_with_item) {
        const bool is_named =
            key == cat(name, '.', option) ||
            (items.contains(key) ? along_with_item && key == name : key == option);
        if (is_named) kept[name].emplace(option);
      };
      keep_if(changed_parameters, false);
      for (const auto& option : item.second.values) keep_if(option.key(), true);
    }
  }
  keep_rates_together(items, kept);
  return kept;
}

void require_known_keys(const std::map<std::string, ItemOptions>& items,
                        const std::vector<std::string>& keys) {
  const auto keeps_nothing = [&](const std::string& key) {
    return std::ranges::all_of(kept_options(items, {key}),
                               [](const auto& item) { return item.second.empty(); });
  };
  const auto unknown = std::ranges::find_if(keys, keeps_nothing);
  if (unknown == keys.end()) return;
  std::vector<std::string> known{changed_parameters};
  for (const auto& [name, options] : items) {
    for (const auto& option : options.values) known.push_back(key_of(name, option.key()));
  }
  fail(ErrorCode::invalid_setting, "keep_live names ", quote(*unknown),
       ", but the keys for the tracked items are ", join(known, ", ", 100));
}

ResumedOptions resume_options(const std::string& item, const Json& saved,
                              const boost::json::object& live, const std::set<std::string>& kept) {
  auto values = live;
  std::vector<std::string> overridden;
  for (auto& option : values) {
    const auto* started =
        saved.is_object() ? saved.get_object().if_contains(option.key()) : nullptr;
    if (started == nullptr || kept.contains(option.key())) continue;
    const auto key = key_of(item, option.key());
    for (const auto& [field, then, now] : differences(*started, option.value(), key)) {
      if (is_unknown(then) || is_unknown(now)) continue;
      overridden.push_back(cat(field, " stays ", then, ", though the program has ", now,
                               " (to change it, set keep_live=", key, ')'));
    }
    option.value() = *started;
  }
  return {.values = values.empty() ? Json() : Json(std::move(values)),
          .overridden = std::move(overridden)};
}

}  // namespace stepkeep
