#include "fuzz/parsers.hpp"

#include <algorithm>
#include <stdexcept>

#include "base/text.hpp"
#include "format/checksums.hpp"
#include "format/journal.hpp"
#include "format/manifest.hpp"
#include "format/pointer.hpp"
#include "format/safetensors.hpp"
#include "stepkeep/error.hpp"

namespace stepkeep::test {
namespace {

constexpr std::string_view source = "input";

void require(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error(invariant);
}

void require_inside(const std::filesystem::path& file) {
  require(!file.empty() && file.is_relative() && std::ranges::count(file, "..") == 0 &&
              file.native().find('\0') == std::string::npos,
          "a listed file lies inside its folder");
}

/// What has been parsed and written must parse again, and be written the same.
template <class Value, class Parse, class Encode>
void require_stable(const Value& value, const Parse& parse, const Encode& encode) {
  const auto text = encode(value);
  try {
    require(encode(parse(text, source)) == text, "a second round trip changes nothing");
  } catch (const Error& error) {
    throw std::logic_error(error.what());
  }
}

void json(std::string_view input) {
  const auto value = parse_json(input, source);
  try {
    require_stable(value, parse_json, dump_json);
  } catch (const Error& error) {
    // An infinity is written as an object, which may be one level too deep.
    if (error.code() != ErrorCode::unsupported) throw;
  }
}

void tensor_file(std::string_view input) {
  const auto length = safetensors::parse_header_length(input, input.size(), source);
  const auto data = input.substr(safetensors::length_bytes + length);
  const auto header = safetensors::parse_header(input.substr(safetensors::length_bytes, length),
                                                data.size(), source);
  std::uint64_t end = 0;
  for (const auto& [tensor, offset] : header.slots) {
    require(offset == end && tensor.bytes() <= data.size() - end, "tensors follow each other");
    end += tensor.bytes();
  }
  require(end == data.size(), "the tensors fill the file");
  for (const auto& tie : header.ties) {
    const auto is_stored = [&](const auto& slot) { return slot.tensor.name == tie.second; };
    require(std::ranges::any_of(header.slots, is_stored), "a tie leads to a tensor");
  }
}

void shard_index(std::string_view input) {
  for (const auto& [tensor, file] : safetensors::parse_index(input, source)) require_inside(file);
}

void checksums(std::string_view input) {
  const auto sums = parse_checksums(input, hash_of(input.substr(0, input.find(' '))), source);
  for (const auto& [file, digest] : sums) require_inside(file);
  require(encode_checksums(sums).size() == input.size(), "no byte is ignored");
}

void manifest(std::string_view input) {
  const auto parsed = parse_manifest(input, source);
  for (const auto& [file, size] : parsed.files) require_inside(file);
  if (!parsed.pointer.empty()) require_inside(parsed.pointer);
  require_stable(parsed, parse_manifest, encode_manifest);
}

void journal(std::string_view input) {
  require_stable(parse_journal(input, source), parse_journal, encode_journal);
}

/// No fuzzer guesses a digest, so this gives the journal's content the right one.
void journal_content(std::string_view input) {
  const auto digest = sha256(dump_json(parse_json(input, source)));
  journal(cat(R"({"sha256":")", digest, R"(","content":)", input, '}'));
}

/// The text chooses between the pointer's two formats.
void pointer(std::string_view input) {
  const auto folder = parse_pointer(cat(source, input.starts_with('{') ? ".json" : ""), input);
  require(!folder.empty() && printable(folder.native()) == folder.native(), "it names a folder");
}

}  // namespace

const std::map<std::string_view, Parser>& parsers() {
  static const std::map<std::string_view, Parser> all{
      {"checksums", checksums}, {"index", shard_index},
      {"journal", journal},     {"journal_content", journal_content},
      {"json", json},           {"manifest", manifest},
      {"pointer", pointer},     {"safetensors", tensor_file}};
  return all;
}

void survive(Parser parser, std::string_view input) {
  try {
    parser(input);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::malformed && error.code() != ErrorCode::newer_format) throw;
  }
}

}  // namespace stepkeep::test
