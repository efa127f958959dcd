#include "base/fail.hpp"
#include "format/json.hpp"

namespace stepkeep {

JsonReader JsonReader::operator[](std::string_view key) const {
  static const Json null;
  const auto* member = object().if_contains(key);
  // Every reader below this one copies the name, so a huge key must not go into it whole.
  constexpr std::size_t longest_key = 256;
  JsonReader reader(member != nullptr ? *member : null, source_,
                    cat(field_, field_.empty() ? "" : ".", key.substr(0, longest_key)));
  reader.top_key_ = top_key_;
  return reader;
}

std::vector<JsonReader> JsonReader::elements(std::size_t most) const {
  if (!value_->is_array()) refuse("an array");
  if (value_->get_array().size() > most) refuse(cat("at most ", most, " elements"));
  std::vector<JsonReader> readers(value_->get_array().size(), *this);
  for (std::size_t i = 0; i < readers.size(); ++i) readers[i].value_ = &value_->get_array()[i];
  return readers;
}

const boost::json::object& JsonReader::object() const {
  if (!value_->is_object()) refuse("an object");
  return value_->get_object();
}

std::string JsonReader::string() const {
  if (!value_->is_string()) refuse("a string");
  return std::string(value_->get_string());
}

bool JsonReader::flag() const {
  if (!is_null() && !value_->is_bool()) refuse("true or false");
  return *value_ == true;
}

std::int64_t JsonReader::count() const {
  if (!value_->is_int64() || value_->get_int64() < 0) refuse("a whole number from 0 up");
  return value_->get_int64();
}

std::int64_t JsonReader::counter() const {
  if (count() > limits::counter) refuse(cat("at most ", limits::counter));
  return count();
}

double JsonReader::number() const {
  if (!value_->is_number()) refuse("a number");
  return value_->to_number<double>();
}

void JsonReader::refuse(std::string_view expected) const {
  const auto field = cat(top_key_, top_key_.empty() || field_.empty() ? "" : ".", field_);
  fail(ErrorCode::malformed, source_, ": expected ", expected,
       field.empty() ? "" : cat(" for ", quote(field)), ", found ", quote(dump_json(*value_)));
}

}  // namespace stepkeep
