#include "base/text.hpp"

#include <algorithm>
#include <array>
#include <boost/nowide/utf/utf.hpp>
#include <charconv>

namespace stepkeep {
namespace {

namespace utf = boost::nowide::utf;

/// Removes one character from the front of `text`, or one byte if no character starts there.
std::optional<char32_t> take_character(std::string_view& text) {
  const auto* next = text.begin();
  const auto character = utf::utf_traits<char>::decode(next, text.end());
  const bool valid = character != utf::illegal && character != utf::incomplete;
  text.remove_prefix(valid ? static_cast<std::size_t>(next - text.begin()) : 1);
  return valid ? std::optional<char32_t>(character) : std::nullopt;
}

bool is_control(char32_t character) {
  return character < 0x20 || (character >= 0x7f && character < 0xa0);
}

}  // namespace

std::string join(std::span<const std::string> parts, std::string_view separator,
                 std::size_t limit) {
  std::string text;
  for (std::size_t i = 0; i < std::min(parts.size(), limit); ++i) {
    text += cat(i == 0 ? "" : separator, parts[i]);
  }
  if (parts.size() > limit) text += cat(separator, "and ", parts.size() - limit, " more");
  return text;
}

std::string quote(std::string_view text) {
  constexpr std::size_t longest = 300;
  return cat('\'', text.substr(0, longest), text.size() > longest ? "...'" : "'");
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto before = text;
    const auto character = take_character(text);
    const auto bytes = before.substr(0, before.size() - text.size());
    if (character && !is_control(*character)) {
      result += bytes;
      continue;
    }
    for (const unsigned char byte : bytes) result += cat("\\x", hex(byte));
  }
  return result;
}

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    if (!take_character(text)) return false;
  }
  return true;
}

std::string lowercase(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t begin = 0, end = 0; end != std::string_view::npos; begin = end + 1) {
    end = text.find(separator, begin);
    parts.push_back(trim(text.substr(begin, end - begin)));
  }
  return parts;
}

std::string_view without_byte_order_mark(std::string_view text) {
  return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text;
}

std::optional<std::int64_t> parse_digits(std::string_view text) {
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc{} || end != text.end() || text.starts_with('-')) return std::nullopt;
  return value;
}

std::string hex(unsigned char byte) {
  constexpr std::string_view digits = "0123456789abcdef";
  return {digits[byte / 16], digits[byte % 16]};
}

std::string count_of(std::size_t count, std::string_view noun) {
  return cat(count, ' ', noun, count == 1 ? "" : "s");
}

std::string format_bytes(std::uint64_t bytes) {
  constexpr std::array units{"B", "kB", "MB", "GB", "TB", "PB", "EB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 999.5; ++unit) value /= 1000;
  return cat(format_number(value, 3), ' ', units.at(unit));
}

std::string format_number(double value, int significant_digits) {
  std::array<char, 64> text{};
  const auto result = std::to_chars(text.begin(), text.end(), value, std::chars_format::general,
                                    significant_digits);
  return {text.begin(), result.ptr};
}

std::string format_shape(std::span<const std::int64_t> shape) {
  std::string text = "[";
  for (const auto size : shape) text += cat(text.size() > 1 ? ", " : "", size);
  return text + "]";
}

}  // namespace stepkeep
