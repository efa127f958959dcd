#include "run/choose.hpp"

#include <algorithm>

#include "fail.hpp"
#include "ranks/same_folder.hpp"
#include "store/overall.hpp"
#include "transfer/checkpoint_reader.hpp"
#include "transfer/parallel.hpp"

namespace stepkeep {
namespace {

constexpr std::string_view way_around_lacking =
    "To do without, name the item in skip, or set trainable_only";

/// The main rank's walk from the newest candidate to the oldest.
class Candidates {
 public:
  Candidates(const Lookup& lookup, const Needs& needs, const Listener& report)
      : lookup_(lookup), needs_(needs), report_(report), next_(lookup.candidates.rbegin()) {}

  /// The next one whose manifest gives no reason to fall back. Throws Error{none_usable}.
  const Entry& next() {
    const auto& all = lookup_.candidates;
    if (!lookup_.means_latest) return all.back();
    if (next_ == all.rbegin()) pass_over_unreadable();
    while (next_ != all.rend() && !next_->problem) {
      const auto& entry = *next_++;
      const auto reason = why_unfit(entry, needs_);
      if (reason.empty()) return entry;
      any_lacking_ |= entry.is_healthy();
      pass_over(entry, reason);
    }
    fail(ErrorCode::none_usable, "no checkpoint in ", all.back().path.parent_path(),
         " can be resumed. ", join(summary_, "; ", 5), ". ",
         any_lacking_ ? way_around_lacking : "Resume one by its step or path, or use another dir");
  }

  void pass_over(const Entry& entry, const std::string& reason) {
    reasons_.emplace(reason_key(entry), reason);
    summary_.push_back(cat(entry.name, ": ", reason));
    report_({Event::Kind::fell_back, entry.step(), entry.path, reason});
  }

  /// Makes a remote candidate a local one. Returns false if it is damaged, and has been passed
  /// over.
  bool fetch(Entry& entry, const ChoiceTools& tools) try {
    entry = tools.fetch(entry);
    reasons_.erase(entry.name);  // They were about the copy that it has replaced.
    return true;
  } catch (const Error& error) {
    if (!is_damage(error.code()) || !lookup_.means_latest) throw;
    pass_over(entry, error.what());
    return false;
  }

  [[nodiscard]] const Reasons& reasons() const { return reasons_; }

 private:
  /// Any entry that cannot be read may be the newest.
  void pass_over_unreadable() {
    for (const auto& entry : lookup_.candidates) {
      if (!entry.problem) break;
      if (!is_damage(entry.problem->code())) throw Error(*entry.problem);
      pass_over(entry, entry.problem->what());
    }
  }

  const Lookup& lookup_;
  const Needs& needs_;
  const Listener& report_;
  History::const_reverse_iterator next_;
  Reasons reasons_;
  std::vector<std::string> summary_;
  bool any_lacking_ = false;
};

/// All that the manifest alone can tell. Returns the contract's accepted changes.
std::vector<std::string> require_fit(const Entry& entry, const Demands& demands,
                                     const std::vector<Json>& positions, const Settings& settings) {
  if (entry.problem) throw Error(*entry.problem);
  require_world(entry, static_cast<int>(positions.size()), settings.on_world_change);
  auto accepted = require_contract(entry, demands.contract, settings.accept_changes);
  if (const auto absent = lacking(entry.manifest, demands.needs); !absent.empty()) {
    fail(ErrorCode::state_mismatch, "cannot restore ", entry.path, ": ", absent, ". ",
         way_around_lacking);
  }
  std::set<std::int64_t> taken;
  for (const auto& position : positions) taken.insert(position.as_int64());
  for (const auto& name : demands.needs.items) require_positions(entry, name, taken);
  return accepted;
}

/// For another rank: the entry that the main one has proposed.
Entry find_proposed(const Json& proposal, const ChoiceTools& tools) {
  const auto path = tools.settings.dir / std::string_view(proposal.at("path").as_string());
  require_visible(tools.disk, path);
  auto entry = read_entry(tools.disk, path);
  if (entry && entry->problem) throw Error(*entry->problem);
  if (!entry || entry->manifest.id != proposal.at("id").as_string()) {
    fail(ErrorCode::ranks_disagree, path, " is not the checkpoint that rank 0 sees there");
  }
  return std::move(*entry);
}

std::map<std::string, State> read_verified(const Entry& entry, const Demands& demands,
                                           const ChoiceTools& tools) {
  const auto seat = tools.team.seat();
  CheckpointReader reader(tools.disk, entry);
  reader.verify(thread_count(tools.settings.threads), tools.progress, seat);
  std::map<std::string, State> saved;
  for (const auto& [name, sharing] : demands.sharing) {
    if (!entry.manifest.items.contains(name)) continue;  // A companion item.
    const auto owner = saved_owner(entry.manifest, name, sharing, seat);
    if (owner) saved.emplace(name, reader.item(name, *owner));
  }
  return saved;
}

}  // namespace

Choice choose(const Lookup& lookup, const Demands& demands, const ChoiceTools& tools) {
  auto& team = tools.team;
  Candidates candidates(lookup, demands.needs, tools.report);
  Choice choice{.origin = {.entry = {}, .needs = demands.needs, .passed_over = {}}, .saved = {}};
  auto& entry = choice.origin.entry;
  std::vector<std::string> accepted;

  const auto report_position = [&] { return Team::Report{.facts = team.seat().position}; };
  const auto propose = [&](const std::vector<Json>& positions) {
    do {
      entry = candidates.next();
      accepted = require_fit(entry, demands, positions, tools.settings);
    } while (is_remote(entry) && !candidates.fetch(entry, tools));
    // Hosts may mount the run folder in different places.
    const auto path =
        entry.path.parent_path() == tools.settings.dir ? entry.path.filename() : entry.path;
    return Team::to_all(Json{{"path", path.native()},
                             {"id", entry.manifest.id},
                             {"may fall back", lookup.means_latest}});
  };
  while (true) {
    const auto proposal = team.meet("the choice of a checkpoint", report_position, propose);
    try {
      team.all("the verification of a checkpoint", [&] {
        if (!team.is_main()) entry = find_proposed(proposal, tools);
        choice.saved = read_verified(entry, demands, tools);
      });
      break;
    } catch (const Error& error) {
      if (!is_damage(error.code()) || !proposal.at("may fall back").as_bool()) throw;
      if (team.is_main()) candidates.pass_over(entry, error.what());
    }
  }
  choice.origin.passed_over = candidates.reasons();

  const auto warn = [&](const std::string& message) {
    tools.report({.step = entry.step(), .path = entry.path, .message = message});
  };
  if (!accepted.empty()) warn(describe_accepted(accepted));
  if (!entry.is_healthy()) warn(why_unfit(entry, {}));
  return choice;
}

}  // namespace stepkeep
