#include "settings/values.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <stdexcept>

#include "base/text.hpp"

namespace stepkeep::values {
namespace {

struct Unit {
  std::string_view name;
  double factor;
};

constexpr auto byte_units = std::to_array<Unit>({{"", 1},
                                                 {"b", 1},
                                                 {"kb", 1e3},
                                                 {"mb", 1e6},
                                                 {"gb", 1e9},
                                                 {"tb", 1e12},
                                                 {"kib", 0x1p10},
                                                 {"mib", 0x1p20},
                                                 {"gib", 0x1p30},
                                                 {"tib", 0x1p40}});
constexpr auto time_units = std::to_array<Unit>({{"ms", 1e-3},
                                                 {"s", 1},
                                                 {"sec", 1},
                                                 {"second", 1},
                                                 {"seconds", 1},
                                                 {"m", 60},
                                                 {"min", 60},
                                                 {"minute", 60},
                                                 {"minutes", 60},
                                                 {"h", 3600},
                                                 {"hour", 3600},
                                                 {"hours", 3600},
                                                 {"d", 86400},
                                                 {"day", 86400},
                                                 {"days", 86400}});

[[noreturn]] void expected(std::string_view what) {
  throw std::invalid_argument(cat("expected ", what));
}

/// The value as trimmed, lower-case text, whatever its JSON type.
std::string word(const Json& value) {
  return value.is_string() ? lowercase(trim(value.get_string())) : dump_json(value);
}

std::string numeral(const Json& value) {
  auto text = word(value);
  std::erase(text, '_');
  return text;
}

/// Removes a number that is not negative from the front of `text`.
std::optional<double> take_number(std::string_view& text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc{} || !std::isfinite(number) || number < 0) return std::nullopt;
  text = trim({end, text.end()});
  return number;
}

/// Removes a number and its unit from the front of `text`.
std::optional<double> take_quantity(std::string_view& text, std::span<const Unit> units) {
  const auto number = take_number(text);
  const auto name = text.substr(0, text.find_first_not_of("abcdefghijklmnopqrstuvwxyz"));
  const auto unit = std::ranges::find(units, name, &Unit::name);
  if (!number || unit == units.end()) return std::nullopt;
  text = trim(text.substr(name.size()));
  return *number * unit->factor;
}

std::optional<double> plain_number(std::string_view text) {
  const auto number = take_number(text);
  return text.empty() ? number : std::nullopt;
}

std::string_view unwrap(std::string_view text, char opening, char closing) {
  const bool wrapped = text.size() >= 2 && text.front() == opening && text.back() == closing;
  return wrapped ? text.substr(1, text.size() - 2) : text;
}

}  // namespace

bool is_unset(const Json& value) {
  const auto text = word(value);
  return text.empty() || text == "null" || text == "none" || text == "off" || text == "auto";
}

bool is_auto(const Json& value) { return word(value) == "auto"; }

std::string_view unquoted(std::string_view text) {
  for (const char mark : {'"', '\''}) {
    const auto inner = unwrap(text, mark, mark);
    if (inner != text && inner.find(mark) == std::string_view::npos) return inner;
  }
  return text;
}

std::int64_t count(const Json& value) {
  const auto text = numeral(value);
  if (const auto digits = parse_digits(text)) return *digits;
  // "1.000" is one to some people and a thousand to others.
  const auto point = text.find('.');
  const bool ambiguous =
      point != std::string::npos && text.size() - point == 4 && text.find('e') == std::string::npos;
  const auto number = plain_number(text);
  if (ambiguous || !number || *number != std::floor(*number) || *number > 0x1p53) {
    expected("a whole number, such as 1000 or 1e3");
  }
  return static_cast<std::int64_t>(*number);
}

std::int64_t bytes(const Json& value) {
  const auto whole = numeral(value);
  std::string_view text = whole;
  const auto size = take_quantity(text, byte_units);
  if (!size || !text.empty() || *size > 0x1p62) expected("a size, such as 2GB or 512MiB");
  return std::llround(*size);
}

double seconds(const Json& value) {
  constexpr std::string_view forms = "a time, such as 900, 15m, 1h30m or 01:30:00";
  const auto whole = numeral(value);
  if (const auto number = plain_number(whole)) return *number;
  double total = 0;
  if (const auto clock = split(whole, ':'); clock.size() == 3) {
    for (const auto part : clock) {
      const auto number = plain_number(part);
      if (!number) expected(forms);
      total = total * 60 + *number;
    }
    return total;
  }
  for (std::string_view text = whole; !text.empty();) {
    const auto part = take_quantity(text, time_units);
    if (!part) expected(forms);
    total += *part;
  }
  return total;
}

double share(const Json& value) {
  const auto whole = numeral(value);
  std::string_view text = whole;
  const auto number = take_number(text);
  if (!number || !(text.empty() || text == "%")) expected("a share, such as 2% or 0.02");
  return text.empty() ? *number : *number / 100;
}

bool flag(const Json& value) {
  const auto text = word(value);
  if (text == "true" || text == "yes" || text == "on" || text == "1") return true;
  if (text == "false" || text == "no" || text == "off" || text == "0") return false;
  expected("true or false");
}

std::string text(const Json& value) {
  if (value.is_null()) return "";
  if (value.is_number()) return cat(count(value));
  if (!value.is_string()) expected("a string");
  return std::string(trim(value.get_string()));
}

std::size_t choice(const Json& value, std::span<const std::string_view> choices) {
  auto found = std::ranges::find(choices, word(value));
  if (found == choices.end() && is_unset(value)) found = std::ranges::find(choices, "none");
  if (found == choices.end()) {
    expected(cat("one of ", join(std::vector<std::string>(choices.begin(), choices.end()))));
  }
  return static_cast<std::size_t>(found - choices.begin());
}

std::vector<Json> list(const Json& value) {
  if (is_unset(value)) return {};
  if (const auto* array = value.if_array()) return {array->begin(), array->end()};
  if (!value.is_string()) return std::vector<Json>(1, value);
  std::vector<Json> elements;
  for (const auto part : split(unwrap(trim(value.get_string()), '[', ']'), ',')) {
    if (!elements.empty() && part.starts_with("00") && parse_digits(part)) {
      expected("numbers without a comma for thousands, as in 1000,2000");
    }
    if (!part.empty()) elements.emplace_back(unquoted(part));
  }
  return elements;
}

}  // namespace stepkeep::values
