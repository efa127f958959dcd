#include "stepkeep/parameter_groups.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "base/fail.hpp"

namespace stepkeep {
namespace {

using GroupMatches = std::vector<std::optional<std::size_t>>;
using GroupMembers = std::set<std::string_view>;

template <class... Parts>
[[noreturn]] void refuse_groups(const Parts&... reason) {
  fail(ErrorCode::state_mismatch, reason...,
       "; to keep the state of the parameters that remain, set keep_live=params, ",
       "or skip this item to start the optimizer afresh");
}

GroupMembers members_of(const std::vector<std::string>& group) {
  return {group.begin(), group.end()};
}

/// The names that `group` has and `other` lacks, for a message.
std::string only_in(const GroupMembers& group, const GroupMembers& other) {
  std::vector<std::string> names;
  for (const auto name : group) {
    if (!other.contains(name)) names.emplace_back(name);
  }
  return cat('[', join(names, ", ", 5), ']');
}

void require_same_order(const std::vector<std::string>& saved,
                        const std::vector<std::string>& live) {
  if (saved == live) return;
  const auto [was, is] = std::ranges::mismatch(saved, live);
  const bool has_example = was != saved.end() && is != live.end();
  fail(ErrorCode::state_mismatch, "this optimizer needs its parameters in the saved order",
       has_example ? cat(", but has ", quote(*is), " in the place of ", quote(*was)) : "",
       "; skip this item to start the optimizer afresh");
}

GroupMatches match_equal_groups(const ParameterGroups& saved, const ParameterGroups& live,
                                GroupRule rule) {
  if (saved.size() != live.size()) {
    refuse_groups("the count of parameter groups is ", saved.size(), " in the checkpoint and ",
                  live.size(), " in the live optimizer");
  }
  std::multimap<GroupMembers, std::size_t> unmatched;
  for (std::size_t i = 0; i < saved.size(); ++i) unmatched.emplace(members_of(saved[i]), i);

  GroupMatches matches;
  for (std::size_t i = 0; i < live.size(); ++i) {
    const auto members = members_of(live[i]);
    const auto match = unmatched.lower_bound(members);
    if (match == unmatched.end() || match->first != members) {
      const auto counterpart = members_of(saved[i]);
      refuse_groups("no saved group has the parameters of group ", i, ": only the live group has ",
                    only_in(members, counterpart), ", only the saved one ",
                    only_in(counterpart, members));
    }
    if (rule == GroupRule::same_order) require_same_order(saved[match->second], live[i]);
    matches.emplace_back(match->second);
    unmatched.erase(match);
  }
  return matches;
}

GroupMatches match_overlapping_groups(const ParameterGroups& saved, const ParameterGroups& live) {
  // Where several ranks' groups were saved together, a parameter may be in more than one.
  std::map<std::string_view, std::set<std::size_t>> groups_with;
  for (std::size_t i = 0; i < saved.size(); ++i) {
    for (const auto& name : saved[i]) groups_with[name].insert(i);
  }
  GroupMatches matches(live.size());
  for (std::size_t i = 0; i < live.size(); ++i) {
    std::map<std::size_t, std::size_t> in_common;
    for (const auto& name : live[i]) {
      for (const auto group : groups_with[name]) ++in_common[group];
    }
    const auto most =
        std::ranges::max_element(in_common, {}, [](const auto& each) { return each.second; });
    if (most != in_common.end()) matches[i] = most->first;
    if (live[i].empty() && i < saved.size()) matches[i] = i;  // Other ranks have its parameters.
  }
  return matches;
}

}  // namespace

GroupMatches match_groups(const ParameterGroups& saved, const ParameterGroups& live,
                          GroupRule rule) {
  return rule == GroupRule::most_in_common ? match_overlapping_groups(saved, live)
                                           : match_equal_groups(saved, live, rule);
}

}  // namespace stepkeep
