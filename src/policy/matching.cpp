#include "policy/matching.hpp"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>

#include "base/fail.hpp"
#include "format/dtype.hpp"
#include "policy/renaming.hpp"

namespace stepkeep {
namespace {

struct Faults {
  std::vector<std::string> types;
  std::vector<std::string> missing;
  std::vector<std::string> unused;

  void require_none(const Match& match) const {
    std::vector<std::string> parts;
    if (!types.empty()) parts.push_back(join(types, "; "));
    if (!missing.empty()) parts.push_back(cat("live but not saved: ", summarize(missing)));
    if (!unused.empty()) parts.push_back(cat("saved but not live: ", summarize(unused)));
    if (parts.empty()) return;
    std::vector<std::string> matched;
    matched.reserve(match.copies.size());
    for (const auto& [source, target] : match.copies) matched.push_back(source->name);
    fail(ErrorCode::state_mismatch, join(parts, "; "),
         ". Nothing was changed. To resume with layers added or removed, set keep_live=params. ",
         "Otherwise skip the item, or use load_weights and exclude those tensors",
         advise(missing, unused, std::move(matched)));
  }
};

}  // namespace

Match match_tensors(std::span<const Tensor> saved, std::span<const Tensor> live,
                    const Allowances& allowances) {
  Match match;
  Faults faults;
  boost::unordered_flat_map<std::string_view, std::size_t> live_index(live.size());
  for (std::size_t i = 0; i < live.size(); ++i) live_index.emplace(live[i].name, i);
  const auto live_first = first_of_ties(live);
  const auto is_loaded = [&](const Tensor& source) {
    return live_index.contains(source.name) && !allowances.leave_unused(source);
  };
  const bool names_may_differ =
      !allowances.strict && (allowances.may_be_surplus || std::ranges::any_of(saved, is_loaded));
  const bool may_be_surplus = names_may_differ || allowances.may_be_surplus;

  std::vector<const Tensor*> source_of(live.size());
  for (const auto& source : saved) {
    const auto found = live_index.find(source.name);
    if (allowances.leave_unused(source) || (may_be_surplus && found == live_index.end())) {
      match.report.unused.push_back(source.name);
      continue;
    }
    if (found == live_index.end()) {
      faults.unused.push_back(source.name);
      continue;
    }
    const auto& target = live[found->second];
    if (source.dtype != target.dtype || source.shape != whole_shape(target)) {
      faults.types.push_back(cat(source.name, " was saved as ", describe_type(source),
                                 " and is live as ", describe_type(target)));
    }
    auto& chosen = source_of[live_first[found->second]];
    if (chosen == nullptr) {
      chosen = &source;
      match.copies.push_back({&source, &target});
    } else if (chosen->access != source.access) {
      match.must_be_equal.push_back({chosen, &source});
    }
  }
  for (std::size_t i = 0; i < live.size(); ++i) {
    if (source_of[live_first[i]] != nullptr) continue;
    const bool may_be_missing = names_may_differ || allowances.may_be_missing(live[i]);
    (may_be_missing ? match.report.missing : faults.missing).push_back(live[i].name);
  }
  faults.require_none(match);
  return match;
}

}  // namespace stepkeep
