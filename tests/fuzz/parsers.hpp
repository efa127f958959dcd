#pragma once

#include <map>
#include <string_view>

namespace stepkeep::test {

/// Parses `input` as the file "input". It throws the parser's Error, or std::logic_error if the
/// parser has accepted something that its callers could not rely on.
using Parser = void (*)(std::string_view input);

/// Every parser of bytes that come from a disk, by name.
const std::map<std::string_view, Parser>& parsers();

/// Runs `parser`, and swallows a proper refusal. Anything else that comes out of it is a bug.
void survive(Parser parser, std::string_view input);

}  // namespace stepkeep::test
