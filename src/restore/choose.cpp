#include "restore/choose.hpp"

#include "format/names.hpp"
#include "ranks/same_folder.hpp"
#include "restore/download.hpp"

namespace stepkeep {
namespace {

struct Proposal {
  std::string path;
  bool is_in_home = false;  ///< `path` is then a name in `dir`, which hosts may mount anywhere.
  std::string name;
  std::string id;
  bool may_fall_back = false;
  bool is_in_mirror = false;
};
BOOST_DESCRIBE_STRUCT(Proposal, (), (path, is_in_home, name, id, may_fall_back, is_in_mirror))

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
      if (reason.empty()) {
        require_all_needs(entry);
        return entry;
      }
      any_lacking_ |= entry.is_healthy() && !entry.is_shed();
      pass_over(entry, reason);
    }
    fail(ErrorCode::none_usable, "no checkpoint in ", all.back().path.parent_path(),
         " can be resumed. ", join(summary_, "; ", 5), ". ",
         any_lacking_ ? way_around_lacking : "Resume one by its step or path, or use another dir",
         std::ranges::any_of(all, &Entry::is_shed)
             ? ". One that is shed serves only for its weights"
             : "");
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
  void require_all_needs(const Entry& entry) const {
    const auto absent = lacking(entry.manifest, needs_);
    if (absent.empty()) return;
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

Entry place_of(const Proposal& proposal, const Path& dir) {
  Entry entry{.path = proposal.is_in_home ? dir / proposal.path : Path(proposal.path),
              .name = proposal.name};
  entry.manifest.id = proposal.id;
  return entry;
}

/// `encode_manifest` puts the id second, after the format.
bool starts_with_id(Disk disk, const Entry& entry) try {
  constexpr std::uint64_t enough_bytes = 80;
  const auto file = disk.open(entry.path / names::manifest);
  return file.read_text(0, std::min(file.size(), enough_bytes))
             .find(cat(R"("id": ")", entry.manifest.id, '"')) != std::string::npos;
} catch (const Error& error) {
  if (!is_absent(error) && !is_damage(error.code())) throw;
  return false;
}

}  // namespace

Entry read_proposed(Disk disk, const Entry& proposed) {
  require_visible(disk, proposed.path);
  auto entry = read_entry(disk, proposed.path);
  if (entry && entry->problem) throw Error(*entry->problem);
  if (!entry || entry->manifest.id != proposed.manifest.id) {
    fail(ErrorCode::ranks_disagree, proposed.path, " is not the checkpoint that rank 0 sees there");
  }
  return std::move(*entry);
}

void require_proposed(Disk disk, const Entry& proposed) {
  require_visible(disk, proposed.path);
  if (!starts_with_id(disk, proposed)) read_proposed(disk, proposed);
}

Origin Chooser::first_readable(const Lookup& lookup, const Needs& needs, const CheckManifest& check,
                               const std::function<void(Entry&)>& read) {
  Candidates candidates(lookup, needs, reporter_.inbox());
  Entry entry;
  const auto propose = [&] {
    entry = candidates.next();
    if (entry.problem) throw Error(*entry.problem);
    check(entry);
    const bool is_in_mirror = entry.tier == Entry::mirror_tier;
    const auto path = is_in_mirror ? settings_.dir / entry.name : entry.path;
    const bool is_in_home = path.parent_path() == settings_.dir;
    return Proposal{.path = is_in_home ? path.filename() : path,
                    .is_in_home = is_in_home,
                    .name = entry.name,
                    .id = entry.manifest.id,
                    .may_fall_back = candidates.may_fall_back(),
                    .is_in_mirror = is_in_mirror};
  };
  while (true) {
    const auto proposal = ranks_.broadcast({"the choice of a checkpoint"}, propose);
    try {
      if (proposal.is_in_mirror) {
        download_from_mirror(repository_, entry, ranks_, reporter_, interrupt_);
        candidates.reasons.erase(entry.path);  // It was about the copy that this one has replaced.
      }
      if (!ranks_.is_main()) entry = place_of(proposal, settings_.dir);
      read(entry);
      return {std::move(entry), needs, std::move(candidates.reasons)};
    } catch (const Error& error) {
      if (!is_damage(error.code()) || !proposal.may_fall_back) throw;
      if (ranks_.is_main()) candidates.pass_over(entry, error.what());
    }
  }
}

}  // namespace stepkeep
