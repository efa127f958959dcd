#include "run/choose.hpp"

#include "format/names.hpp"
#include "ranks/same_folder.hpp"
#include "restore/download.hpp"

namespace stepkeep {
namespace {

struct Proposal {
  std::string path;  ///< Relative inside the run folder, which hosts may mount in different places.
  std::string id;
  bool may_fall_back = false;
  bool is_in_mirror = false;
};
BOOST_DESCRIBE_STRUCT(Proposal, (), (path, id, may_fall_back, is_in_mirror))

/// The main rank's walk from the newest candidate to the oldest.
class Candidates {
 public:
  Candidates(const Lookup& lookup, const Needs& needs, Listener report)
      : lookup_(lookup),
        needs_(needs),
        report_(std::move(report)),
        next_(lookup.candidates.rbegin()) {}

  /// The next one whose manifest gives no reason to fall back. Throws Error{none_usable}.
  const Entry& next() {
    const auto& all = lookup_.candidates;
    if (!lookup_.means_latest) return *next_++;
    if (next_ == all.rbegin()) pass_over_unreadable();
    while (next_ != all.rend() && !next_->problem) {
      const auto& entry = *next_++;
      const auto reason = why_unfit(entry, needs_);
      if (reason.empty()) return with_all_needs(entry);
      any_lacking_ |= entry.is_healthy();
      pass_over(entry, reason);
    }
    fail(ErrorCode::none_usable, "no checkpoint in ", all.back().path.parent_path(),
         " can be resumed. ", join(summary_, "; ", 5), ". ",
         any_lacking_ ? way_around_lacking : "Resume one by its step or path, or use another dir");
  }

  [[nodiscard]] bool may_fall_back() const {
    return lookup_.means_latest || next_ != lookup_.candidates.rend();
  }

  void pass_over(const Entry& entry, const std::string& reason) {
    reasons.emplace(entry.path, reason);
    summary_.push_back(cat(entry.name, ": ", reason));
    report_({Event::Kind::fell_back, entry.step(), entry.path, reason});
  }

  Reasons reasons;

 private:
  /// Falling back from a complete save would set healthy steps aside.
  [[nodiscard]] const Entry& with_all_needs(const Entry& entry) const {
    const auto absent = lacking(entry.manifest, needs_);
    if (absent.empty()) return entry;
    fail(ErrorCode::none_usable, "cannot resume from ", entry.path, ": ", absent, ". ",
         way_around_lacking);
  }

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
  Listener report_;
  History::const_reverse_iterator next_;
  std::vector<std::string> summary_;
  bool any_lacking_ = false;
};

Entry find_proposed(const RunContext& run, const Proposal& proposal) {
  const bool is_address = names::is_address(proposal.path);
  const auto path = is_address ? Path(proposal.path) : run.settings.dir / proposal.path;
  if (!names::is_address(path)) require_visible(run.disk, path);
  auto entry = read_entry(run.disk, path);
  if (entry && entry->problem) throw Error(*entry->problem);
  if (!entry || entry->manifest.id != proposal.id) {
    fail(ErrorCode::ranks_disagree, path, " is not the checkpoint that rank 0 sees there");
  }
  return std::move(*entry);
}

}  // namespace

Origin choose(RunContext& run, Repository& repository, const Lookup& lookup,
              const Demands& demands) {
  if (lookup.is_local) {
    const auto& entry = lookup.candidates.at(0);
    run.ranks.broadcast({"the choice of a checkpoint"}, [&] { demands.check_manifest(entry); });
    run.ranks.on_all({"the verification of a checkpoint"}, [&] { demands.read(entry); });
    return {entry, demands.needs};
  }
  Candidates candidates(lookup, demands.needs, run.reporter.inbox());
  Entry entry;
  const auto propose = [&] {
    entry = candidates.next();
    if (entry.problem) throw Error(*entry.problem);
    demands.check_manifest(entry);
    const bool is_in_mirror = entry.tier == Entry::mirror_tier;
    const auto path = is_in_mirror ? run.settings.dir / entry.name : entry.path;
    return Proposal{path.parent_path() == run.settings.dir ? path.filename() : path,
                    entry.manifest.id, candidates.may_fall_back(), is_in_mirror};
  };
  while (true) {
    const auto proposal = run.ranks.broadcast({"the choice of a checkpoint"}, propose);
    try {
      if (proposal.is_in_mirror) {
        download_from_mirror(repository, entry, run.ranks, run.reporter, run.interrupt);
        candidates.reasons.erase(entry.path);  // It was about the copy that this one has replaced.
      }
      run.ranks.on_all({"the verification of a checkpoint"}, [&] {
        if (!run.ranks.is_main()) entry = find_proposed(run, proposal);
        demands.read(entry);
      });
      return {std::move(entry), demands.needs, std::move(candidates.reasons)};
    } catch (const Error& error) {
      if (!is_damage(error.code()) || !proposal.may_fall_back) throw;
      if (run.ranks.is_main()) candidates.pass_over(entry, error.what());
    }
  }
}

}  // namespace stepkeep
