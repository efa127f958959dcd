#pragma once

#include <boost/json/value.hpp>
#include <string>
#include <string_view>

namespace stepkeep {

using Json = boost::json::value;

/// Parses JSON so that every double comes back with the bits that `dump_json` was given.
/// Throws Error{malformed}, naming `source`, on bad syntax, a repeated key or a broken limit.
Json parse_json(std::string_view text, std::string_view source);

/// Writes one line of JSON. NaN and infinities become `{"$float": "nan" | "inf" | "-inf"}`.
/// Throws Error{unsupported} for a value that `parse_json` would refuse.
std::string dump_json(const Json& value);

}  // namespace stepkeep
