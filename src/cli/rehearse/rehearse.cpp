// `stepkeep rehearse`: which runs to make, and what their differences mean.

#include <unistd.h>

#include <cstdio>
#include <ranges>

#include "cli/commands.hpp"
#include "cli/rehearse/divergence.hpp"
#include "store/catalog.hpp"

namespace stepkeep::cli {
namespace {

using boost::json::array;
using boost::json::object;

struct Plan {
  std::set<Step> resumes;
  Step last = 0;
};

/// The result of one resume.
struct Finding {
  Step from = 0;
  Step until = 0;
  std::optional<Divergence> divergence{};
  bool lacks_state = true;  ///< If not, the program does not repeat itself.
};

std::vector<Step> parse_steps(const char* flag, const std::string& typed) {
  Settings settings;
  with_context(flag, ErrorCode::invalid_use, [&] { settings.merge(object{{"at_steps", typed}}); });
  if (settings.at_steps.empty() || std::ranges::min(settings.at_steps) < 1) {
    fail(ErrorCode::invalid_use, flag, " needs steps from 1 up");
  }
  return settings.at_steps;
}

Plan make_plan(const Arguments& arguments) {
  constexpr Step steps_after = 4;
  const auto& flags = arguments.settings;
  const auto resumes =
      flags.contains("at") ? parse_steps("--at", flags.at("at")) : std::vector<Step>{1, 3, 6};
  const auto highest = std::min(std::ranges::max(resumes), limits::counter);
  const auto last = flags.contains("steps") ? parse_steps("--steps", flags.at("steps"))
                                            : std::vector{highest + steps_after};
  Plan plan{{resumes.begin(), resumes.end()}, last[0]};
  if (last.size() > 1) fail(ErrorCode::invalid_use, "--steps takes one step");
  if (plan.last <= (flags.contains("at") ? *plan.resumes.rbegin() : 1)) {
    fail(ErrorCode::invalid_use,
         "--steps must lie past the steps to resume from, or nothing would be compared");
  }
  plan.resumes.erase(plan.resumes.lower_bound(plan.last), plan.resumes.end());
  return plan;
}

/// A loop that reports only some steps has saved the first one past each that was asked for.
std::set<Step> steps_to_resume(const Plan& plan, const Trial& unbroken, bool were_asked_for) {
  std::set<Step> steps;
  for (const auto asked : plan.resumes) {
    const auto saved = unbroken.checkpoints.lower_bound(asked);
    if (saved != unbroken.checkpoints.end() && saved->first < unbroken.last_step()) {
      if (saved->second.manifest.items.empty())
        Runner::refuse(unbroken, "the program tracks no state, so there is nothing to compare");
      if (!saved->second.is_healthy())
        Runner::refuse(unbroken, "step ", saved->first, " cannot be resumed: there is ",
                       saved->second.manifest.unhealthy);
      steps.insert(saved->first);
    } else if (were_asked_for || steps.empty()) {
      if (unbroken.last_step() < plan.last) {
        Runner::refuse(unbroken, "the program has ended at step ", unbroken.last_step(),
                       ", before it could be compared after step ", asked);
      }
      Runner::refuse(
          unbroken, "the program saves no step between ", asked, " and ", unbroken.last_step(),
          ", where it was stopped. Give --at a step that it saves, and --steps a later one");
    }
  }
  return steps;
}

template <class... Parts>
void show_progress(const Parts&... parts) {
  if (::isatty(STDERR_FILENO) == 1) std::fputs(cat("stepkeep: ", parts..., '\n').c_str(), stderr);
}

Finding try_resume(Runner& runner, const Trial& unbroken, Step from) {
  const auto all = [](Step, const std::string&) { return true; };
  show_progress("resuming from step ", from);
  const auto second = runner.resume_from(from, cat("resumed-from-", from));
  Finding finding{from, second.last_step(), first_divergence(unbroken, second, from, all)};
  if (finding.divergence) {
    show_progress("it differs; resuming from step ", from, " once more, to find the cause");
    const auto third = runner.resume_from(from, cat("resumed-from-", from, "-again"));
    // A metric that the two resumed runs disagree on is a measurement, and no sign of lost state.
    const auto repeats = [&](Step step, const std::string& name) {
      if (!third.checkpoints.contains(step)) return false;
      const auto& again = third.checkpoints.at(step).manifest.metrics;
      return again.contains(name) &&
             again.at(name) == second.checkpoints.at(step).manifest.metrics.at(name);
    };
    finding.divergence = first_divergence(unbroken, second, from, repeats);
    // Untracked state that starts at random also makes two resumed runs differ.
    finding.lacks_state =
        second.untracked != third.untracked ||
        !first_divergence(second, third, from, [](Step, const std::string&) { return false; });
    runner.discard(third);
  }
  runner.discard(second);
  runner.require_not_interrupted();
  return finding;
}

std::string describe(const std::string& name, const ItemChange& item) {
  std::vector<std::string> parts;
  if (item.changed > 0) {
    const auto largest = item.largest.value_or(0);
    parts.push_back(cat(item.changed, " of ", count_of(item.tensors, "tensor"),
                        largest > 0 ? cat(", by up to ", format_number(largest, 2)) : ""));
  }
  const auto brief = [](const std::string& text) {
    return text.size() > 40 ? text.substr(0, 37) + "..." : text;
  };
  if (!item.fields.empty()) {
    const auto& [field, unbroken, resumed] = item.fields.front();
    parts.push_back(cat(field.starts_with(name + '.') ? field.substr(name.size() + 1) : field,
                        " is ", brief(resumed), " instead of ", brief(unbroken)));
  }
  if (item.fields.size() > 1) parts.push_back(count_of(item.fields.size() - 1, "more value"));
  return parts.empty() ? "same" : join(parts, "; ");
}

std::string when(const Divergence& divergence) {
  if (divergence.same_until + 1 == divergence.step) return cat("at step ", divergence.step);
  return cat("after step ", divergence.same_until, " and by step ", divergence.step);
}

void explain(const Finding& finding, const Divergence& divergence, const Trial& unbroken,
             Page& page) {
  page.line("not exact: the resumed run first differs ", when(divergence));
  std::size_t width = 0;
  for (const auto& [name, item] : divergence.items) width = std::max(width, name.size());
  for (const auto& [name, item] : divergence.items) {
    page.line("  ", name, std::string(width + 2 - name.size(), ' '), describe(name, item));
  }
  if (divergence.items.empty()) {
    page.line("  it ends at step ", std::max(finding.until, finding.from),
              ", and the unbroken run at step ", unbroken.last_step());
  }
  page.line(
      finding.lacks_state
          ? cat("  cause: the checkpoint of step ", finding.from, " lacks state that training uses")
          : cat("  cause: the program does not repeat itself. Two runs from step ", finding.from,
                " differ too: look at threads, kernels, the clock, or a seed that is new in each "
                "process"));
}

Json to_json(const Finding& finding) {
  object json{{"from_step", finding.from}, {"exact", !finding.divergence},
              {"first_step", nullptr},     {"same_until", finding.until},
              {"cause", nullptr},          {"items", array()}};
  if (!finding.divergence) return json;
  json["first_step"] = finding.divergence->step;
  json["same_until"] = finding.divergence->same_until;
  json["cause"] = finding.lacks_state ? "missing_state" : "not_repeatable";
  for (const auto& [name, item] : finding.divergence->items) {
    if (!item.differs()) continue;
    array fields;
    for (const auto& [field, unbroken, resumed] : item.fields) {
      fields.push_back(object{{"name", field}, {"unbroken", unbroken}, {"resumed", resumed}});
    }
    json["items"].get_array().push_back(object{{"name", name},
                                               {"tensors", item.tensors},
                                               {"changed", item.changed},
                                               {"largest_difference", or_null(item.largest)},
                                               {"fields", fields}});
  }
  return json;
}

/// Each kind of object once, with its ranks if some have none.
std::vector<std::string> list_untracked(const Trial& trial) {
  std::map<std::string, std::set<std::int64_t>> ranks;
  for (const auto& each : trial.untracked) ranks[each.what].insert(each.rank);
  std::vector<std::string> listed;
  for (const auto& [what, own] : ranks) {
    const bool is_on_all = std::ssize(own) == trial.checkpoints.begin()->second.manifest.world_size;
    listed.push_back(
        is_on_all ? what
                  : cat(what, " on rank ", *own.begin(), own.size() > 1 ? " and others" : ""));
  }
  return listed;
}

Report report_on(const std::vector<Finding>& findings, const Trial& unbroken) {
  Report report;
  const auto fault = std::ranges::find_if(
      findings, [](const Finding& each) { return each.divergence.has_value(); });
  report.fine = fault == findings.end();
  array resumes;
  std::vector<std::string> steps;
  for (const auto& finding : findings) {
    resumes.push_back(to_json(finding));
    steps.push_back(cat(finding.from));
  }
  if (report.fine) {
    report.page.line("exact: resumed from step", steps.size() > 1 ? "s " : " ", join(steps),
                     ", the run has the same bits up to step ", unbroken.last_step());
    report.page.line("  compared: ",
                     join(stepkeep::describe(unbroken.checkpoints.rbegin()->second).items));
  } else if (const auto& divergence = fault->divergence) {
    explain(*fault, *divergence, unbroken, report.page);
  }
  const auto untracked = list_untracked(unbroken);
  if (!untracked.empty()) report.page.line("  not tracked: ", join(untracked, ", and "));
  for (const auto& finding : findings) {
    if (report.fine || &finding == &*fault) continue;
    report.page.line("from step ", finding.from, ": ",
                     finding.divergence ? cat("differs ", when(*finding.divergence)) : "same");
  }
  report.json = {{"exact", report.fine},
                 {"last_step", unbroken.last_step()},
                 {"resumes", resumes},
                 {"not_tracked", array(untracked.begin(), untracked.end())}};
  return report;
}

}  // namespace

Report rehearse(const Arguments& arguments) try {
  const auto plan = make_plan(arguments);
  std::set steps_to_save{plan.last};
  for (const auto step : plan.resumes) steps_to_save.insert({step, step + 1});
  Runner runner(arguments.several, steps_to_save, arguments.destination);
  show_progress("training to step ", plan.last);
  const auto& unbroken = runner.run_unbroken();
  const auto steps = steps_to_resume(plan, unbroken, arguments.settings.contains("at"));
  std::vector<Finding> findings;
  for (const auto step : std::views::reverse(steps))
    findings.insert(findings.begin(), try_resume(runner, unbroken, step));
  return report_on(findings, unbroken);
} catch (const std::exception& error) {
  // Exit status 1 says "not exact", so no failure may have it.
  fail(ErrorCode::invalid_use, error.what());
}

}  // namespace stepkeep::cli
