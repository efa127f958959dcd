#include "format/shedding_note.hpp"

#include <boost/json/value_from.hpp>

#include "base/fail.hpp"
#include "format/json.hpp"
#include "format/names.hpp"

namespace stepkeep {

std::string encode_shedding_note(const SheddingNote& note) {
  const auto json = dump_json({{"manifest", note.manifest},
                               {"checksums", note.checksums},
                               {"sha256_sums", note.sha256_sums},
                               {"removed", boost::json::value_from(note.removed)}});
  return sha256(json) + json;
}

std::optional<SheddingNote> parse_shedding_note(std::string_view text) try {
  const auto json = text.substr(std::min(text.find('{'), text.size()));
  if (!text.starts_with(sha256(json))) return std::nullopt;
  const auto document = parse_json(json, names::shedding);
  const JsonReader root(document, names::shedding);
  SheddingNote note{root["manifest"].string(), root["checksums"].string(),
                    root["sha256_sums"].string()};
  for (const auto& file : root["removed"].elements()) {
    note.removed.push_back(file.string());
    // An item's files lie at the top, so no link can lead a removal out of the checkpoint.
    if (!names::is_inner_path(file.string()) || file.string().find('/') != std::string::npos)
      return std::nullopt;
  }
  return note;
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace stepkeep
