#include "policy/renaming.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <optional>

#include "base/text.hpp"

namespace stepkeep {
namespace {

using Names = std::vector<std::string>;

bool is_pattern(std::string_view rule) { return rule.find('*') != std::string_view::npos; }

/// What each `*` stands for, if `pattern` fits all of `name`. All but the last take the least.
std::optional<Names> captures(std::string_view pattern, std::string_view name) {
  const auto head = pattern.substr(0, pattern.find('*'));
  const auto tail = pattern.substr(pattern.rfind('*') + 1);
  if (head.size() + tail.size() > name.size() || !name.starts_with(head) || !name.ends_with(tail))
    return {};
  name = name.substr(head.size(), name.size() - head.size() - tail.size());
  pattern = pattern.substr(head.size() + 1, pattern.size() - head.size() - 1 - tail.size());
  Names found;
  for (; !pattern.empty(); pattern.remove_prefix(pattern.find('*') + 1)) {
    const auto literal = pattern.substr(0, pattern.find('*'));
    const auto at = name.find(literal);
    if (at == std::string_view::npos) return {};
    found.emplace_back(name.substr(0, at));
    name.remove_prefix(at + literal.size());
  }
  found.emplace_back(name);
  return found;
}

std::string filled(std::string_view replacement, const Names& parts) {
  std::string name;
  auto part = parts.begin();
  for (const char c : replacement)
    name += c == '*' && part != parts.end() ? *part++ : std::string(1, c);
  return name;
}

/// With `*` for each part that is a number.
std::string pattern_of(std::string_view name) {
  std::string pattern;
  for (std::size_t at = 0; at <= name.size();) {
    const auto part = name.substr(at, name.find('.', at) - at);
    const bool is_number =
        !part.empty() && part.find_first_not_of("0123456789") == std::string_view::npos;
    pattern += cat(at == 0 ? "" : ".", is_number ? "*" : part);
    at += part.size() + 1;
  }
  return pattern;
}

/// Each way to cut a name after a dot, or not at all, into a prefix and the rest.
std::vector<std::pair<std::string, std::string>> cuts_of(const std::string& name) {
  constexpr std::size_t deepest = 4;
  std::vector<std::pair<std::string, std::string>> cuts{{"", name}};
  for (auto dot = name.find('.'); dot != std::string::npos && cuts.size() < deepest;
       dot = name.find('.', dot + 1))
    cuts.emplace_back(name.substr(0, dot + 1), name.substr(dot + 1));
  return cuts;
}

using Votes = std::map<Renames::value_type, std::size_t>;

/// Among equals, the shortest.
std::optional<Renames::value_type> winner(const Votes& votes) {
  const auto best = std::ranges::max_element(votes, {}, [](const auto& each) {
    return std::pair(each.second, -std::ssize(each.first.first) - std::ssize(each.first.second));
  });
  return best == votes.end() ? std::nullopt : std::optional(best->first);
}

/// A wrapper's prefix that one side has more, such as "module.", or one that has another name.
Votes votes_for_prefixes(const Names& missing, const Names& unused) {
  constexpr std::size_t most = 4;  // A rest that many names have, such as "bias", says nothing.
  std::map<std::string, Names> prefixes_before;
  for (const auto& live : missing) {
    for (auto& [prefix, rest] : cuts_of(live)) prefixes_before[rest].push_back(std::move(prefix));
  }
  Votes votes;
  for (const auto& saved : unused) {
    for (const auto& [prefix, rest] : cuts_of(saved)) {
      const auto found = prefixes_before.find(rest);
      if (found == prefixes_before.end() || found->second.size() > most) continue;
      for (const auto& live : found->second) {
        const bool is_a_guess =
            !prefix.empty() && !live.empty() && rest.find('.') == std::string::npos;
        if (!is_a_guess) ++votes[{prefix, live}];
      }
    }
  }
  return votes;
}

/// The last parts that older libraries gave to the parameters of a norm.
Renames old_endings(const std::set<std::string>& missing, const Names& unused) {
  Renames rules;
  for (const auto& rule : Renames{{"*.gamma", "*.weight"}, {"*.beta", "*.bias"}}) {
    std::set<std::string> used;
    const auto helps = [&](const std::string& name) {
      return missing.contains(renamed(name, {rule}, used));
    };
    if (std::ranges::any_of(unused, helps)) rules.push_back(rule);
  }
  return rules;
}

/// Applies `rules`, and moves the names that then fit to `matched`.
void settle(const Renames& rules, std::set<std::string>& missing, Names& unused, Names& matched) {
  std::set<std::string> used;
  Names left;
  for (auto& saved : unused) {
    auto name = renamed(std::move(saved), rules, used);
    (missing.erase(name) > 0 ? matched : left).push_back(std::move(name));
  }
  unused = std::move(left);
}

/// For each name, the widest pattern that spares the `matched` ones.
Names exclusions(const Names& names, const Names& matched) {
  std::map<std::string, bool> is_safe;
  const auto spares = [&](const std::string& pattern) {
    const auto hits = [&](const std::string& name) {
      return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    };
    if (!is_safe.contains(pattern)) is_safe[pattern] = std::ranges::none_of(matched, hits);
    return is_safe[pattern];
  };
  constexpr std::size_t most = 20;
  std::set<std::string> patterns;
  for (const auto& name : names) {
    if (patterns.size() > most) break;
    const Names widest_first{name.substr(0, name.find('.')) + ".*", pattern_of(name)};
    const auto found = std::ranges::find_if(widest_first, spares);
    const bool has_dot = name.find('.') != std::string::npos;
    patterns.insert(has_dot && found != widest_first.end() ? *found : name);
  }
  return {patterns.begin(), patterns.end()};
}

}  // namespace

std::string renamed(std::string name, const Renames& rules, std::set<std::string>& used) {
  for (const auto& [prefix, replacement] : rules) {
    if (is_pattern(prefix) || !name.starts_with(prefix)) continue;
    name.replace(0, prefix.size(), replacement);
    used.insert(prefix);
    break;
  }
  for (const auto& [pattern, replacement] : rules) {
    const auto parts = is_pattern(pattern) ? captures(pattern, name) : std::nullopt;
    if (!parts) continue;
    used.insert(pattern);
    return filled(replacement, *parts);
  }
  return name;
}

std::string summarize(const Names& names) {
  constexpr std::size_t few = 8;
  constexpr std::size_t shown = 3;
  if (names.size() <= few) return join(names);
  std::map<std::string, std::size_t> counts;
  for (const auto& name : names) ++counts[pattern_of(name)];
  std::vector<std::pair<std::string, std::size_t>> ordered(counts.begin(), counts.end());
  std::ranges::stable_sort(ordered, std::greater{}, [](const auto& each) { return each.second; });
  Names patterns;
  for (const auto& [pattern, count] : ordered)
    patterns.push_back(count > 1 ? cat(pattern, " (", count, ')') : pattern);
  return cat(names.size(), " tensors, named ", join(patterns, ", ", shown));
}

std::string advise(const Names& missing, const Names& unused, Names matched) {
  std::set<std::string> wanted(missing.begin(), missing.end());
  auto left = unused;
  Renames rules;
  std::string text;
  const auto prefix = winner(votes_for_prefixes(missing, unused));
  const auto moves = [&](const std::string& name) { return name.starts_with(prefix->first); };
  if (prefix && std::ranges::none_of(matched, moves)) {
    settle(rules = {*prefix}, wanted, left, matched);
    text = cat(", or rename the prefix ", quote(prefix->first), " to ", quote(prefix->second));
  }
  const auto endings = old_endings(wanted, left);
  settle(endings, wanted, left, matched);
  rules.insert(rules.end(), endings.begin(), endings.end());
  if (matched.empty()) return text;

  Names arguments;
  Names parts;
  for (const auto& [from, to] : rules) parts.push_back(cat(quote(from), ": ", quote(to)));
  if (!parts.empty()) arguments.push_back(cat("rename={", join(parts), '}'));
  left.insert(left.end(), wanted.begin(), wanted.end());
  parts = exclusions(left, matched);
  for (auto& pattern : parts) pattern = quote(pattern);
  if (!parts.empty()) arguments.push_back(cat("exclude=[", join(parts, ", ", 20), ']'));
  if (arguments.empty()) return text;
  return cat(text, ". With ", join(arguments), ", ", matched.size(), " tensors would load");
}

}  // namespace stepkeep
