#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "base/fail.hpp"
#include "format/json.hpp"
#include "format/limits.hpp"

namespace stepkeep {
namespace {

/// Boost's serializer cannot indent, and what it writes for NaN differs between its versions.
class Printer {
 public:
  explicit Printer(bool indent) : indent_(indent) {}

  std::string print(const Json& value) && {
    write(value, 0);
    if (indent_) text_ += '\n';
    if (text_.size() > limits::text_bytes) {
      fail(ErrorCode::unsupported, "a JSON value is longer than ", limits::text_bytes,
           " bytes; store bulk data as tensors");
    }
    return std::move(text_);
  }

 private:
  void write(const Json& value, std::size_t depth) {
    switch (value.kind()) {
      case boost::json::kind::null:
        text_ += "null";
        break;
      case boost::json::kind::bool_:
        text_ += value.get_bool() ? "true" : "false";
        break;
      case boost::json::kind::int64:
        append(text_, value.get_int64());
        break;
      case boost::json::kind::uint64:
        append(text_, value.get_uint64());
        break;
      case boost::json::kind::double_:
        write_double(value.get_double(), depth);
        break;
      case boost::json::kind::string:
        append_json_string(text_, value.get_string());
        break;
      case boost::json::kind::array:
        write_array(value.get_array(), depth);
        break;
      case boost::json::kind::object:
        write_members("{}", value.get_object(), depth, indent_, [&](const auto& member) {
          append_json_string(text_, member.key());
          text_ += indent_ ? ": " : ":";
          write(member.value(), depth + 1);
        });
    }
  }

  void write_array(const boost::json::array& array, std::size_t depth) {
    const bool only_numbers = std::ranges::all_of(array, &Json::is_number);
    write_members("[]", array, depth, indent_ && !only_numbers,
                  [&](const Json& element) { write(element, depth + 1); });
  }

  template <class Members, class WriteOne>
  void write_members(std::string_view brackets, const Members& members, std::size_t depth,
                     bool line_each, const WriteOne& write_one) {
    if (depth >= limits::json_depth) {
      fail(ErrorCode::unsupported, "a JSON value is nested deeper than ", limits::json_depth,
           " levels");
    }
    text_ += brackets.front();
    for (const auto& member : members) {
      if (&member != members.begin()) text_ += indent_ && !line_each ? ", " : ",";
      if (line_each) new_line(depth + 1);
      write_one(member);
    }
    if (line_each && !members.empty()) new_line(depth);
    text_ += brackets.back();
  }

  void new_line(std::size_t depth) { text_.append(1, '\n').append(2 * depth, ' '); }

  void write_double(double value, std::size_t depth) {
    std::array<char, 32> buffer{};
    const std::string_view digits(buffer.data(),
                                  std::to_chars(buffer.begin(), buffer.end(), value).ptr);
    if (!std::isfinite(value)) {
      write(boost::json::object{{"$float", std::isnan(value) ? "nan" : digits}}, depth);
      return;
    }
    text_ += digits;
    if (digits.find_first_of(".e") == std::string_view::npos) text_ += ".0";
  }

  bool indent_;
  std::string text_;
};

}  // namespace

/// Escapes DEL and the C1 controls too, so that the text is safe on a terminal.
void append_json_string(std::string& text, std::string_view string) {
  const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  if (std::ranges::all_of(string, is_plain)) {
    text.append(1, '"').append(string) += '"';
    return;
  }
  if (!is_utf8(string)) fail(ErrorCode::unsupported, "the text ", quote(string), " is not UTF-8");
  const auto byte_at = [&](std::size_t i) { return static_cast<unsigned char>(string[i]); };
  text += '"';
  for (std::size_t i = 0; i < string.size(); ++i) {
    const bool c1_control = byte_at(i) == 0xc2 && byte_at(i + 1) < 0xa0;
    const auto byte = byte_at(c1_control ? ++i : i);
    if (c1_control || byte < 0x20 || byte == 0x7f) {
      text += cat("\\u00", hex(byte));
      continue;
    }
    if (byte == '"' || byte == '\\') text += '\\';
    text += string[i];
  }
  text += '"';
}

std::string dump_json(const Json& value) { return Printer(false).print(value); }

std::string dump_json_file(const Json& value) { return Printer(true).print(value); }

}  // namespace stepkeep
