#include <algorithm>
#include <boost/json/basic_parser_impl.hpp>
#include <boost/json/monotonic_resource.hpp>
#include <charconv>
#include <limits>
#include <vector>

#include "base/fail.hpp"
#include "format/json.hpp"
#include "format/limits.hpp"

namespace stepkeep {
namespace {

/// Turns `{"$float": ...}` back into the number it stands for.
void decode_non_finite(Json& object) {
  const auto* name = object.get_object().if_contains("$float");
  if (name == nullptr || object.get_object().size() != 1) return;
  using Limits = std::numeric_limits<double>;
  if (*name == "nan") {
    object = Limits::quiet_NaN();
  } else if (*name == "inf") {
    object = Limits::infinity();
  } else if (*name == "-inf") {
    object = -Limits::infinity();
  }
}

/// Builds a value from the parser's events. Boost's own builder keeps the last of two equal keys,
/// and before 1.83 it rounds doubles wrongly, which would change a learning rate on resume.
class Builder {
  using Text = boost::json::string_view;
  using Status = boost::system::error_code;

 public:
  static constexpr std::size_t max_object_size = boost::json::object::max_size();
  static constexpr std::size_t max_array_size = boost::json::array::max_size();
  static constexpr std::size_t max_key_size = limits::text_bytes;
  static constexpr std::size_t max_string_size = limits::text_bytes;

  explicit Builder(boost::json::storage_ptr memory) : result(std::move(memory)) {}

  Json result;
  std::optional<std::string> repeated_key;

  static bool on_document_begin(Status&) { return true; }
  static bool on_document_end(Status&) { return true; }
  static bool on_comment_part(Text, Status&) { return true; }
  static bool on_comment(Text, Status&) { return true; }

  bool on_object_begin(Status&) { return open(boost::json::object(result.storage())); }
  bool on_array_begin(Status&) { return open(boost::json::array(result.storage())); }
  bool on_array_end(std::size_t, Status&) { return close(); }
  bool on_object_end(std::size_t, Status&) {
    decode_non_finite(open_.back().container);
    return close();
  }

  bool on_key_part(Text part, std::size_t, Status&) { return collect(part); }
  bool on_string_part(Text part, std::size_t, Status&) { return collect(part); }
  bool on_number_part(Text part, Status&) { return collect(part); }

  bool on_key(Text last, std::size_t, Status& status) {
    collect(last);
    auto& [container, key] = open_.back();
    key.swap(text_);
    text_.clear();
    if (!container.get_object().contains(key)) return true;
    repeated_key = key;
    status = boost::json::error::syntax;
    return false;
  }
  bool on_string(Text last, std::size_t, Status&) {
    collect(last);
    return add(Json(Text(text_), result.storage()));
  }
  bool on_double(double approximate, Text last, Status&) {
    collect(last);
    // Out of range, from_chars leaves the approximation: zero or infinity.
    std::from_chars(text_.data(), text_.data() + text_.size(), approximate);
    return add(approximate);
  }
  bool on_int64(std::int64_t value, Text, Status&) { return add(value); }
  bool on_uint64(std::uint64_t value, Text, Status&) { return add(value); }
  bool on_bool(bool value, Status&) { return add(value); }
  bool on_null(Status&) { return add(nullptr); }

 private:
  struct Open {
    Json container;
    std::string key;
  };

  bool collect(Text part) {
    text_.append(part.data(), part.size());
    return true;
  }
  bool open(Json container) {
    open_.push_back({.container = std::move(container), .key = {}});
    return true;
  }
  bool close() {
    auto container = std::move(open_.back().container);
    open_.pop_back();
    return add(std::move(container));
  }
  bool add(Json value) {
    text_.clear();
    if (open_.empty()) {
      result = std::move(value);
    } else if (auto* array = open_.back().container.if_array()) {
      array->push_back(std::move(value));
    } else {
      open_.back().container.get_object().emplace(open_.back().key, std::move(value));
    }
    return true;
  }

  std::vector<Open> open_;
  std::string text_;
};

/// Finds the largest object or array, and builds nothing.
class Counter {
  using Text = boost::json::string_view;
  using Status = boost::system::error_code;

 public:
  static constexpr std::size_t max_object_size = limits::text_bytes;
  static constexpr std::size_t max_array_size = limits::text_bytes;
  static constexpr std::size_t max_key_size = limits::text_bytes;
  static constexpr std::size_t max_string_size = limits::text_bytes;

  explicit Counter(std::string_view uncounted_key) : uncounted_key_(uncounted_key) {}

  std::size_t largest = 0;

  bool on_object_begin(Status&) { return ++depth_ > 0; }
  bool on_object_end(std::size_t size, Status&) {
    return note(--depth_ == 0 && has_uncounted_key_ ? size - 1 : size);
  }
  bool on_array_end(std::size_t size, Status&) { return note(size); }
  bool on_key(Text key, std::size_t, Status&) {
    has_uncounted_key_ |= depth_ == 1 && key == uncounted_key_;
    return true;
  }

  static bool on_document_begin(Status&) { return true; }
  static bool on_document_end(Status&) { return true; }
  static bool on_array_begin(Status&) { return true; }
  static bool on_comment_part(Text, Status&) { return true; }
  static bool on_comment(Text, Status&) { return true; }
  static bool on_key_part(Text, std::size_t, Status&) { return true; }
  static bool on_string_part(Text, std::size_t, Status&) { return true; }
  static bool on_string(Text, std::size_t, Status&) { return true; }
  static bool on_number_part(Text, Status&) { return true; }
  static bool on_double(double, Text, Status&) { return true; }
  static bool on_int64(std::int64_t, Text, Status&) { return true; }
  static bool on_uint64(std::uint64_t, Text, Status&) { return true; }
  static bool on_bool(bool, Status&) { return true; }
  static bool on_null(Status&) { return true; }

 private:
  bool note(std::size_t size) {
    largest = std::max(largest, size);
    return true;
  }

  std::string_view uncounted_key_;
  bool has_uncounted_key_ = false;
  std::size_t depth_ = 0;
};

Json parse(std::string_view text, std::string_view source, bool typed_by_hand,
           boost::json::storage_ptr memory = {}) try {
  if (text.size() > limits::text_bytes) {
    fail(ErrorCode::malformed, source, " is longer than ", limits::text_bytes, " bytes");
  }
  boost::json::parse_options options;
  options.max_depth = limits::json_depth;
  options.allow_comments = options.allow_trailing_commas = typed_by_hand;
  boost::json::basic_parser<Builder> parser(options, std::move(memory));
  boost::system::error_code status;
  const auto used = parser.write_some(false, text.data(), text.size(), status);
  if (!status && used == text.size()) return std::move(parser.handler().result);

  std::string cause = status ? status.message() : "text after the value";
  if (const auto& key = parser.handler().repeated_key) {
    cause = cat("the key ", quote(*key), " appears twice");
  } else if (status == boost::json::error::too_deep) {
    cause = cat("nested deeper than ", limits::json_depth, " levels");
  }
  const auto line = std::ranges::count(text.substr(0, used), '\n') + 1;
  const auto rest = text.substr(used, 30);
  fail(ErrorCode::malformed, source, " is not valid UTF-8 JSON: line ", line, ": ", cause,
       rest.empty() ? "" : cat(" at ", quote(rest.substr(0, rest.find_first_of("\r\n")))));
} catch (const std::bad_alloc&) {
  throw out_of_memory(cat("parse the ", format_bytes(text.size()), " of JSON in ", source));
}

}  // namespace

std::size_t largest_container(std::string_view text, std::string_view uncounted_key) {
  boost::json::parse_options options;
  options.max_depth = limits::json_depth;
  boost::json::basic_parser<Counter> parser(options, uncounted_key);
  boost::system::error_code left_to_parse_json;
  parser.write_some(false, text.data(), text.size(), left_to_parse_json);
  return parser.handler().largest;
}

Json parse_json(std::string_view text, std::string_view source) {
  return parse(text, source, false);
}

Json parse_json_at_once(std::string_view text, std::string_view source) {
  return parse(text, source, false,
               boost::json::make_shared_resource<boost::json::monotonic_resource>());
}

Json parse_typed_json(std::string_view text, std::string_view source) {
  return parse(without_byte_order_mark(text), source, true);
}

}  // namespace stepkeep
