#include <ranges>

#include "base/reporter.hpp"
#include "cli/progress_bar.hpp"
#include "cli/target.hpp"
#include "format/names.hpp"
#include "policy/lineage.hpp"
#include "store/copy_files.hpp"
#include "store/merge.hpp"

namespace stepkeep::cli {
namespace {

/// What has become of one checkpoint or export.
struct Outcome {
  Entry entry;
  std::string status;  ///< "copied", "present", "gone" or "damaged".
  std::string note{};
};

/// The run as far as it is to be copied. Without names, that is all that is live, and its exports.
Catalog choose(RunReader& source, const std::vector<std::string>& names) {
  const auto run = source.view();
  std::ignore = run.find("latest");  // Throws for a path that holds nothing to copy.
  Catalog chosen{.history = run.catalog().history, .journal = run.catalog().journal};
  if (names.empty()) {
    chosen.exports = read_exports(source.disk(), source.path(), run.catalog());
    return chosen;
  }
  chosen.history.clear();
  for (const auto& name : names) {
    auto entry = run.find(name).entry();
    if (!contains(run.catalog().history, entry))
      fail(ErrorCode::invalid_use, entry.path, " is no live checkpoint of ", source.path());
    if (std::ranges::count(chosen.history, entry.path, &Entry::path) == 0)
      chosen.history.push_back(std::move(entry));
  }
  std::ranges::sort(chosen.history, is_older);
  return chosen;
}

class RunCopy {
 public:
  explicit RunCopy(const Arguments& arguments)
      : source_(arguments.path),
        settings_{.dir = resolve(arguments.destination)},
        chosen_(choose(source_, arguments.several)),
        destination_(settings_, {}, print_event, interrupt_) {}

  /// The newest goes first, so that a copy which is cut short can already be resumed from.
  std::vector<Outcome> run() {
    require_fit_destination();
    destination_.lock();
    const auto& there = destination_.home().contents();
    if (joined().journal.rollbacks != there.journal.rollbacks) take_destination();
    std::vector<Outcome> outcomes;
    for (const auto& entry : std::views::reverse(chosen_.history))
      outcomes.push_back(attempt(entry, [&] { return copy_checkpoint(entry); }));
    for (const auto& entry : chosen_.exports)
      outcomes.push_back(attempt(entry, [&] { return copy_export(entry); }));

    auto& home = destination_.home();
    if (const auto* last = newest(home.history()); last != nullptr && destination_.job() > 0) {
      destination_.separate_newest();  // A rollback may have come with the copy.
      destination_.update_pointer(last->manifest.pointer);
      if (source_.tier().final_id() == last->manifest.id) home.mark_final(last->manifest.id);
    }
    return outcomes;
  }

  [[nodiscard]] const Path& destination() const { return settings_.dir; }

 private:
  void require_fit_destination() {
    const auto& to = settings_.dir;
    std::error_code is_no_folder;
    if (to == source_.path() || std::filesystem::equivalent(to, source_.path(), is_no_folder))
      fail(ErrorCode::invalid_use, "cannot copy ", to, " to itself");
    if (read_entry(destination_.disk(), to))
      fail(ErrorCode::invalid_use, to, " is a checkpoint; name the run folder to copy into");
    if (to.native().starts_with(source_.path().native() + '/'))
      fail(ErrorCode::invalid_use, "cannot copy ", source_.path(), " into itself");
    const auto tier = open_tier(to);
    tier->refresh();
    const auto there = tier->catalog();
    const auto is_foreign = [&](const std::string& name) {
      return name != names::exports && find_named(chosen_.history, name) == nullptr &&
             tier->files().kind(to / name) == FileKind::folder;
    };
    if (there.is_empty() && std::ranges::any_of(there.others, is_foreign)) {
      fail(ErrorCode::invalid_use, to,
           " holds other folders, and no run. Name the copy itself, as ", "in ",
           to / source_.path().filename());
    }
  }

  /// That stops a live job there, so it waits until there is something to change.
  void take_destination() {
    if (destination_.job() > 0) return;
    destination_.take_run();
    destination_.follow(joined());
  }

  /// Both runs as one. Throws unless the chosen checkpoints would be live in it.
  Catalog joined() {
    auto there = destination_.home().contents();
    if (!are_related(chosen_, there)) {
      fail(ErrorCode::already_exists, settings_.dir, " holds another run than ", source_.path(),
           ". Copy to a new folder or prefix");
    }
    auto both = merge(chosen_, there);
    const auto* own = newest(chosen_.history);
    if (const auto* last = newest(there.history);
        last != nullptr && own != nullptr && is_ahead(*last, *own) &&
        !contains(both.history, *last) && !is_abandoned(*last, both.journal.rollbacks)) {
      fail(ErrorCode::behind, "the run in ", settings_.dir,
           " has gone another way, and further, to ", last->path,
           ". Copy to a new folder or prefix");
    }
    for (const auto& entry : chosen_.history) {
      if (entry.problem || contains(both.history, entry)) continue;
      fail(ErrorCode::behind, "the run in ", settings_.dir, " has gone on without ", entry.path,
           ", by a rollback or in a later job. Copy to a new folder or prefix");
    }
    return both;
  }

  Outcome attempt(const Entry& entry, const std::function<bool()>& copy) {
    try {
      if (entry.problem) throw Error(*entry.problem);
      const auto began = steady_seconds();
      if (!once_more_if_garbled(copy)) return {entry, "present"};
      print_event({Event::Kind::committed, entry.step(), settings_.dir / entry.name, "",
                   entry.manifest.bytes(), steady_seconds() - began});
      return {entry, "copied"};
    } catch (const Error& error) {
      if (!is_damage(error.code()) && error.code() != ErrorCode::not_found) throw;
      source_.tier().refresh();
      if (is_still_there(source_.disk(), entry)) return {entry, "damaged", error.what()};
      return {entry, "gone", "its job has pruned it meanwhile; copy again"};
    }
  }

  /// Whether the destination has a whole copy, or has replaced it by a later save.
  bool is_present(const Entry& entry) {
    const auto* holder = find_named(destination_.home().history(), entry.name);
    if (holder == nullptr || holder->problem) return false;
    if (holder->manifest.id != entry.manifest.id)
      return is_on_line_of(entry, *holder) && is_older(entry, *holder);
    if (holder->is_shed() && !entry.is_shed()) return false;
    try {
      open_verified(*holder);
      return true;
    } catch (const Error& error) {
      if (!is_damage(error.code())) throw;
      return false;
    }
  }

  /// Returns false if there was no need.
  bool copy_checkpoint(const Entry& entry) {
    auto& home = destination_.home();
    if (is_present(entry)) {
      home.add_metrics(entry.manifest.run_id, entry.step(), entry.manifest.metrics);
      return false;
    }
    take_destination();
    const auto staged = destination_.stage_copy_of(entry);
    try {
      ProgressBar bar(entry.manifest.bytes(), cat("copying ", entry.name));
      const auto disk = destination_.disk();
      copy_files(files_to_copy(entry, disk, settings_.dir, home.history()), source_.disk(),
                 entry.path, disk, staged.folder, bar.listener());
    } catch (...) {
      home.abandon(staged.folder);
      throw;
    }
    destination_.publish_copy(staged, entry);
    return true;
  }

  bool copy_export(const Entry& entry) {
    return !destination_.home().add_export(source_.disk(), entry).empty();
  }

  RunReader source_;
  Settings settings_;
  Catalog chosen_;
  Interrupt interrupt_;
  Repository destination_;
};

}  // namespace

Report copy(const Arguments& arguments) {
  RunCopy job(arguments);
  Report report;
  boost::json::array listed;
  std::vector<Row> rows{{"NAME", "STEP", "SIZE", "STATUS"}};
  std::size_t copied = 0;
  std::uint64_t bytes = 0;
  const auto outcomes = job.run();
  for (const auto& [entry, status, note] : outcomes) {
    const auto name = cat(entry.manifest.is_export ? "exports/" : "", entry.name);
    listed.push_back({{"name", printable(name)},
                      {"step", entry.problem ? Json() : Json(entry.step())},
                      {"bytes", entry.manifest.bytes()},
                      {"status", status},
                      {"note", or_null(note)}});
    rows.push_back({name, format_step(entry.step()), format_bytes(entry.manifest.bytes()),
                    cat(status, note.empty() ? "" : ": ", note)});
    copied += status == "copied" ? 1 : 0;
    bytes += status == "copied" ? entry.manifest.bytes() : 0;
    report.fine &= note.empty();
  }
  report.json = {
      {"to", printable(job.destination().native())}, {"bytes", bytes}, {"checkpoints", listed}};
  report.page.table("<>><", std::move(rows));
  report.page.paragraph();
  report.page.line("copied ", copied, " of ", outcomes.size(), " (", format_bytes(bytes), ") to ",
                   job.destination());
  return report;
}

}  // namespace stepkeep::cli
