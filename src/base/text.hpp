#pragma once

// Building messages and reading what people type.

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace stepkeep {

template <class Part>
void append(std::string& text, const Part& part) {
  if constexpr (std::integral<Part> && !std::same_as<Part, char>) {
    text += std::to_string(part);
  } else if constexpr (std::same_as<Part, std::filesystem::path>) {
    text += part.native();
  } else {
    text += part;
  }
}

/// Joins strings, paths and integers.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

/// Joins at most `limit` parts, and counts the rest.
std::string join(std::span<const std::string> parts, std::string_view separator = ", ",
                 std::size_t limit = 20);

/// `text` in single quotes, cut short if it is very long.
std::string quote(std::string_view text);
/// `text` with control characters and invalid UTF-8 written as `\xNN`.
std::string printable(std::string_view text);
bool is_utf8(std::string_view text);

std::string lowercase(std::string_view text);
/// Drops white space at both ends.
std::string_view trim(std::string_view text);
/// The parts, each trimmed. Empty ones are kept.
std::vector<std::string_view> split(std::string_view text, char separator);
std::string_view without_byte_order_mark(std::string_view text);
/// The value of `text`, if it is nothing but decimal digits and fits.
std::optional<std::int64_t> parse_digits(std::string_view text);

/// Two lower-case digits.
std::string hex(unsigned char byte);
/// Such as "1 tensor" and "2 tensors".
std::string count_of(std::size_t count, std::string_view noun);
/// Such as "1.49 GB".
std::string format_bytes(std::uint64_t bytes);
std::string format_number(double value, int significant_digits);
/// Such as "[32, 64]".
std::string format_shape(std::span<const std::int64_t> shape);

}  // namespace stepkeep
