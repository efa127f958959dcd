#include "run/choose.hpp"

#include <algorithm>

#include "fail.hpp"
#include "transfer/checkpoint_reader.hpp"

namespace stepkeep {
namespace {

constexpr std::string_view way_around_lacking =
    "To do without, name the item in skip, or set trainable_only";

Choice open_verified(Disk disk, const Entry& entry, const Demands& demands, std::size_t threads,
                     const Listener& report, const Progress& progress) {
  CheckpointReader reader(disk, entry);
  const auto accepted = require_contract(entry, demands.contract, demands.accept_changes);
  if (const auto absent = lacking(entry.manifest, demands.needs); !absent.empty()) {
    fail(ErrorCode::state_mismatch, "cannot restore ", entry.path, ": ", absent, ". ",
         way_around_lacking);
  }
  reader.verify(threads, progress);
  Choice choice{.origin = {.entry = entry, .needs = demands.needs, .passed_over = {}}, .saved = {}};
  for (const auto& name : demands.needs.items) choice.saved.emplace(name, reader.item(name));

  const auto warn = [&](const std::string& message) {
    report({.step = entry.step(), .path = entry.path, .message = message});
  };
  if (!accepted.empty()) warn(cat("accepted changes to the contract: ", join(accepted, "; ")));
  if (!entry.is_healthy()) warn(why_unfit(entry, {}));
  return choice;
}

}  // namespace

Choice choose(Disk disk, const Lookup& lookup, const Demands& demands, std::size_t threads,
              const Listener& report, const Progress& progress) {
  const auto& candidates = lookup.candidates;
  if (!lookup.means_latest)
    return open_verified(disk, candidates.back(), demands, threads, report, progress);

  Reasons reasons;
  std::vector<std::string> summary;
  const auto pass_over = [&](const Entry& entry, const std::string& reason) {
    reasons.emplace(entry.name, reason);
    summary.push_back(cat(entry.name, ": ", reason));
    report({.kind = Event::Kind::fell_back,
            .step = entry.step(),
            .path = entry.path,
            .message = reason});
  };
  // Any entry that cannot be read may be the newest.
  for (const auto& entry : candidates) {
    if (!entry.problem) break;
    if (!is_damage(entry.problem->code())) throw Error(*entry.problem);
    pass_over(entry, entry.problem->what());
  }
  bool any_lacking = false;
  for (auto entry = candidates.rbegin(); entry != candidates.rend() && !entry->problem; ++entry) {
    if (const auto reason = why_unfit(*entry, demands.needs); !reason.empty()) {
      any_lacking |= entry->is_healthy();
      pass_over(*entry, reason);
      continue;
    }
    try {
      auto choice = open_verified(disk, *entry, demands, threads, report, progress);
      choice.origin.passed_over = std::move(reasons);
      return choice;
    } catch (const Error& error) {
      if (!is_damage(error.code())) throw;
      pass_over(*entry, error.what());
    }
  }
  fail(ErrorCode::none_usable, "no checkpoint in ", candidates.back().path.parent_path(),
       " can be resumed. ", join(summary, "; ", 5), ". ",
       any_lacking ? way_around_lacking : "Resume one by its step or path, or use another dir");
}

}  // namespace stepkeep
