#include "settings/validate.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/fail.hpp"
#include "base/signals.hpp"
#include "format/keywords.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

namespace fs = std::filesystem;

template <class... Parts>
void require(bool holds, const Parts&... cause) {
  if (!holds) fail(ErrorCode::invalid_setting, cause...);
}

template <class Number>
void require_positive(std::string_view key, std::optional<Number> value) {
  require(!value || *value > 0, key, " must be more than 0; leave it unset to turn it off");
}

/// Absolute, so that a later change of the working folder cannot move the run.
fs::path resolved(std::string_view key, fs::path path) {
  const auto& text = path.native();
  require(text.find("://") == std::string::npos && text.find('\0') == std::string::npos, key, " = ",
          quote(text), ": expected a path on a mounted file system",
          key == "local_dir" ? "" : ", or s3://bucket/prefix");
  // No shell expands a "~" in a settings file or after "key=".
  if (const char* home = std::getenv("HOME"); home != nullptr && *path.begin() == "~") {
    path = home + text.substr(1);
  }
  path = fs::absolute(path);
  while (path.has_relative_path() && (!path.has_filename() || path.filename() == ".")) {
    path = path.parent_path();
  }
  return path;
}

void require_ranges(const Settings& settings) {
  require_positive("every_steps", settings.every_steps);
  require_positive("every_epochs", settings.every_epochs);
  require_positive("every_seconds", timer_seconds(settings));
  require_positive("total_steps", settings.total_steps);
  require_positive("stop_after_seconds", settings.stop_after_seconds);
  require_positive("keep_last", settings.keep_last);
  require_positive("keep_best", settings.keep_best);
  require_positive("keep_every_steps", settings.keep_every_steps);
  require_positive("keep_every_seconds", settings.keep_every_seconds);
  require_positive("keep_full_last", settings.keep_full_last);
  require_positive("export_every_steps", settings.export_every_steps);
  require_positive("local_every_steps", settings.local_every_steps);
  require_positive("local_every_seconds", settings.local_every_seconds);
  require_positive("local_copies", settings.local_copies);
  require_positive("max_overhead", settings.max_overhead);
  require(settings.max_overhead.value_or(0) < 1,
          "max_overhead must be less than 100%; write 2% or 0.02 for two percent");
  require(settings.timeout_seconds > 0, "timeout_seconds must be more than 0");
  require(settings.max_shard_bytes > 0, "max_shard_bytes must be more than 0");
  require(!settings.max_staging_bytes || *settings.max_staging_bytes >= 1'000'000,
          "max_staging_bytes must be at least 1MB");
  const auto threads = settings.threads.value_or(1);
  require(threads >= 1 && threads <= 256, "threads must be from 1 to 256");
  require(std::ranges::none_of(settings.at_steps, [](Step step) { return step < 0; }),
          "at_steps must not be negative");
  for (const auto& name : settings.signals) signal_number(name);
}

void require_names(const Settings& settings) {
  const names::Pattern pattern(settings.name);
  if (settings.pointer.empty()) return;
  const auto problem = names::entry_name_problem(settings.pointer);
  require(problem.empty(), "pointer = ", quote(settings.pointer), ": ", problem);
  require(!pattern.matches(settings.pointer), "pointer = ", quote(settings.pointer),
          " is also a checkpoint's name under name = ", quote(settings.name));
}

void require_agreement(const Settings& settings) {
  require(!settings.keep_best || !settings.best_metric.empty(),
          "keep_best needs best_metric, the name of the metric to rank by");
  require(settings.best_metric.empty() || settings.best_mode,
          "best_metric = ", quote(settings.best_metric),
          " needs best_mode: max if higher is better, and min if lower is");
  require(keyword_of(settings.resume) != Keyword::best || !settings.best_metric.empty(),
          "resume=best needs best_metric, the name of the metric to rank by");
  require(keyword_of(settings.resume) != Keyword::latest || settings.init_from.empty(),
          "init_from is for a run without checkpoints, and resume=latest needs a checkpoint; "
          "use resume=auto");
  require(settings.commit != CommitMode::marker || settings.on_existing != OnExisting::replace,
          "on_existing=replace needs to rename folders, which commit=marker does not do");
  require(settings.mirror.empty() || !names::is_address(settings.dir),
          "dir is in a bucket already, so leave mirror out");
  require(!settings.local_dir.empty() || !(settings.local_every_steps ||
                                           settings.local_every_seconds || settings.local_copies),
          "local_every_steps, local_every_seconds and local_copies need local_dir");
}

Settings overridden_from_outside(Settings settings) {
  return with_context("STEPKEEP_SET", ErrorCode::invalid_setting, [&] {
    const auto overrides = overrides_from_outside();
    boost::json::object changes;
    for (const auto assignment : split(overrides, ';')) {
      if (assignment.empty()) continue;
      for (const auto& change : parse_assignment(assignment))
        changes[change.key()] = change.value();
    }
    return overridden(std::move(settings), changes);
  });
}

}  // namespace

bool is_typed_address(std::string_view typed) { return lowercase(trim(typed)).starts_with("s3:/"); }

fs::path resolve_location(std::string_view key, const fs::path& typed) {
  return is_typed_address(typed.native()) ? fs::path(bucket_address(key, typed.native()))
                                          : resolved(key, typed);
}

std::string bucket_address(std::string_view key, std::string_view typed) {
  std::string whole(trim(typed));
  // Python's pathlib drops one of the two slashes.
  if (is_typed_address(whole) && !whole.substr(3).starts_with("//")) whole.insert(3, 1, '/');
  std::string_view address = whole;
  while (address.size() > names::bucket_scheme.size() && address.ends_with('/'))
    address.remove_suffix(1);
  // The text is not repeated where it may hold a secret, as "s3://key:secret@bucket" does.
  require(
      address.find_first_of("@?") == std::string_view::npos, key,
      " must not contain '@' or '?'. Credentials and the endpoint come from AWS's usual settings");
  require(lowercase(address).starts_with(names::bucket_scheme) &&
              names::is_inner_path(address.substr(names::bucket_scheme.size())),
          key, " = ", quote(typed), ": expected s3://bucket/prefix");
  return cat(names::bucket_scheme, address.substr(names::bucket_scheme.size()));
}

Settings validated(Settings settings) {
  require(!settings.dir.empty(), "dir is required: it names the run folder");
  require(!settings.resume.empty(),
          "resume is empty: expected auto, latest, best, never, a step, a tag or a path");
  settings.dir = resolve_location("dir", settings.dir);
  if (!settings.init_from.empty())
    settings.init_from = resolve_location("init_from", settings.init_from);
  if (!settings.local_dir.empty()) settings.local_dir = resolved("local_dir", settings.local_dir);
  if (settings.resume.starts_with("~/")) settings.resume = resolved("resume", settings.resume);
  if (!settings.mirror.empty()) settings.mirror = bucket_address("mirror", settings.mirror);
  settings.best_mode = best_mode_for(settings.best_metric, settings.best_mode);
  require_ranges(settings);
  require_names(settings);
  require_agreement(settings);
  return settings;
}

std::string overrides_from_outside() {
  const char* text = std::getenv("STEPKEEP_SET");
  return std::string(trim(text != nullptr ? text : ""));
}

Settings overridden(Settings settings, const boost::json::object& changes) {
  const auto metric = settings.best_metric;
  settings.merge(changes);
  if (!metric.empty() && settings.best_metric != metric && !changes.contains("best_mode"))
    settings.best_mode.reset();
  return settings;
}

Settings overridden_and_validated(Settings settings) {
  if (overrides_from_outside().empty()) return validated(std::move(settings));
  settings = overridden_from_outside(std::move(settings));
  return with_context("with STEPKEEP_SET applied", ErrorCode::invalid_setting,
                      [&] { return validated(std::move(settings)); });
}

Json inspect_settings(Settings settings) {
  settings = overridden_from_outside(std::move(settings));
  return {{"has_trigger", has_trigger(settings)},
          {"prunes", retention_of(settings).prunes()},
          {"best_metric", settings.best_metric}};
}

bool has_trigger(const Settings& settings) {
  return settings.every_steps || settings.every_epochs || !settings.at_steps.empty() ||
         std::isfinite(settings.every_seconds.value_or(off)) ||
         (settings.max_overhead && settings.local_dir.empty());
}

bool has_automatic_timer(const Settings& settings) {
  return settings.every_seconds ? settings.every_seconds == automatic_timer
                                : !has_trigger(settings);
}

std::optional<double> timer_seconds(const Settings& settings) {
  constexpr double automatic_seconds = 15 * 60;
  if (has_automatic_timer(settings)) return automatic_seconds;
  return settings.every_seconds == off ? std::nullopt : settings.every_seconds;
}

std::optional<BestMode> best_mode_for(std::string_view metric, std::optional<BestMode> given) {
  const bool is_loss = lowercase(metric).find("loss") != std::string::npos;
  return !given && is_loss ? BestMode::min : given;
}

Json effective_settings(Settings settings) {
  return to_json(overridden_and_validated(std::move(settings)));
}

Retention retention_of(const Settings& settings) {
  return {.keep_last = settings.keep_last,
          .keep_best = settings.keep_best,
          .keep_every_steps = settings.keep_every_steps,
          .best_metric = settings.best_metric,
          .best_mode = settings.best_mode.value_or(BestMode::min),
          .keep_every_seconds = settings.keep_every_seconds,
          .keep_full_last = settings.keep_full_last};
}

}  // namespace stepkeep
