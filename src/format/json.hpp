#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <optional>
#include "format/limits.hpp"
#include "stepkeep/json.hpp"

namespace stepkeep {

/// As `parse_json`, but allows comments, trailing commas and a byte-order mark.
Json parse_typed_json(std::string_view text, std::string_view source);

/// As `parse_json`, for a large document that is read and dropped: its memory is freed at once.
Json parse_json_at_once(std::string_view text, std::string_view source);

/// The size of the largest object or array in `text`, not counting the top-level `uncounted_key`.
/// It allocates nothing, and is many times as fast as `parse_json`.
std::size_t largest_container(std::string_view text, std::string_view uncounted_key);

/// As `dump_json`, but indented and with a final newline.
std::string dump_json_file(const Json& value);

/// Adds `string` to `text` as `dump_json` would write it.
void append_json_string(std::string& text, std::string_view string);

inline Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }
template <class Number>
Json or_null(const std::optional<Number>& number) {
  return number ? Json(*number) : Json();
}

/// Reads a parsed document. Whatever is absent or of another type throws Error{malformed} with the
/// document's name and the field's. The document and `source` must outlive the reader.
class JsonReader {
 public:
  JsonReader(const Json& value, std::string_view source, std::string field = {})
      : value_(&value), source_(source), field_(std::move(field)) {}
  /// For a member of the document's top object. It copies no name.
  JsonReader(const boost::json::key_value_pair& member, std::string_view source)
      : value_(&member.value()), source_(source), top_key_(member.key()) {}

  /// A member of this object. An absent one reads as null.
  JsonReader operator[](std::string_view key) const;
  /// The elements of this array, which has no more than `most`.
  [[nodiscard]] std::vector<JsonReader> elements(std::size_t most = limits::list_entries) const;

  [[nodiscard]] const Json& value() const { return *value_; }
  [[nodiscard]] bool is_null() const { return value_->is_null(); }
  [[nodiscard]] const boost::json::object& object() const;
  [[nodiscard]] std::string string() const;
  /// As `string`, but null reads as empty.
  [[nodiscard]] std::string optional_string() const { return is_null() ? "" : string(); }
  /// Null reads as false.
  [[nodiscard]] bool flag() const;
  /// A whole number that is not negative.
  [[nodiscard]] std::int64_t count() const;
  /// As `count`, with room to count on from it.
  [[nodiscard]] std::int64_t counter() const;
  [[nodiscard]] double number() const;

  [[noreturn]] void refuse(std::string_view expected) const;

 private:
  const Json* value_;
  std::string_view source_;
  std::string_view top_key_{};
  std::string field_{};  ///< Below that key, if there is one.
};

}  // namespace stepkeep
