#pragma once

#include "format/manifest.hpp"
#include "stepkeep/settings.hpp"

namespace stepkeep {

/// `settings` with its paths made absolute. Throws Error{invalid_setting} for a value out of range
/// or for settings that contradict each other.
Settings validated(Settings settings);

/// One `key=value` as an object. Throws Error{invalid_setting} if it seems to be several.
boost::json::object parse_assignment(std::string_view assignment);
/// `settings` with the changes that a user has made from outside. A `best_mode` belongs to its
/// metric, so it does not carry over to another.
Settings overridden(Settings settings, const boost::json::object& changes);

/// The text of the environment variable STEPKEEP_SET, such as "every_steps=2;dir=/tmp/x".
std::string overrides_from_outside();
/// `validated`, after those overrides. An error that they have a part in names the variable.
Settings overridden_and_validated(Settings settings);

Json to_json(const Settings& settings);

Retention retention_of(const Settings& settings);
/// Which end of `metric` is best. Empty if neither `given` nor the metric's name says.
std::optional<BestMode> best_mode_for(std::string_view metric, std::optional<BestMode> given);

/// Whether the settings say when to save to `dir` in mid-run.
bool has_trigger(const Settings& settings);
/// `every_seconds=auto`, which asks for the automatic saves also beside a trigger.
inline constexpr double automatic_timer = -off;
/// Whether the timed saves are the automatic ones, as they are where no trigger is named.
bool has_automatic_timer(const Settings& settings);
/// The interval of timed saves, of either kind.
std::optional<double> timer_seconds(const Settings& settings);

/// Whether the user means an address in a bucket, in any spelling.
bool is_typed_address(std::string_view typed);
/// An absolute path, or an address in one spelling. Throws Error{invalid_setting}, which names
/// `key`.
std::filesystem::path resolve_location(std::string_view key, const std::filesystem::path& typed);
/// "s3://bucket/prefix" in one spelling. Throws Error{invalid_setting}, which names `key`.
std::string bucket_address(std::string_view key, std::string_view typed);

/// Those on which all ranks must agree: all but what depends on a rank's host.
Json shared_settings(const Settings& settings);

}  // namespace stepkeep
