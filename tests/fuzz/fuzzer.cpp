// libFuzzer's entry points. `--parser=NAME` chooses the parser; run.sh tries each in turn.

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <span>

#include "fuzz/parsers.hpp"

namespace {

stepkeep::test::Parser chosen = nullptr;

}  // namespace

// NOLINTNEXTLINE(readability-non-const-parameter): libFuzzer declares it so.
extern "C" int LLVMFuzzerInitialize(int* count, char*** words) {
  constexpr std::string_view option = "--parser=";
  for (const std::string_view word : std::span(*words, *count)) {
    if (!word.starts_with(option)) continue;
    const auto found = stepkeep::test::parsers().find(word.substr(option.size()));
    if (found != stepkeep::test::parsers().end()) chosen = found->second;
  }
  if (chosen != nullptr) return 0;
  std::cerr << "expected --parser=NAME, with a name from tests/fuzz/parsers.cpp\n";
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  stepkeep::test::survive(chosen, {reinterpret_cast<const char*>(data), size});
  return 0;
}
