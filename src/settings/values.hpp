#pragma once

// Reads one setting's value, from JSON or from text as people type it. Each function throws
// std::invalid_argument with what it expected.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stepkeep/json.hpp"

namespace stepkeep::values {

/// Null, "", "none", "off" or "auto": the ways to say that a number or a list is not set.
bool is_unset(const Json& value);
bool is_auto(const Json& value);
/// `text` without a pair of quotes around all of it.
std::string_view unquoted(std::string_view text);

/// 1000, "1e3" or "1_000".
std::int64_t count(const Json& value);
/// A count, "2GB" or "512 MiB".
std::int64_t bytes(const Json& value);
/// A number, "15m", "1h30m" or "01:30:00".
double seconds(const Json& value);
/// "2%" or 0.02.
double share(const Json& value);
bool flag(const Json& value);
/// A string, or the digits of a whole number. Null is empty.
std::string text(const Json& value);
/// The index of the choice, in any letter case.
std::size_t choice(const Json& value, std::span<const std::string_view> choices);
/// The elements of an array, of "a, b", or of "[a, b]"; or a single value.
std::vector<Json> list(const Json& value);

}  // namespace stepkeep::values
