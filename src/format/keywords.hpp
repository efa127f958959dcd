#pragma once

#include <cstdint>
#include <string_view>

#include "base/text.hpp"

namespace stepkeep {

/// The words that `resume` and `Which` give a meaning of their own, in any letter case.
enum class Keyword : std::uint8_t { none, automatic, latest, best, never };

inline Keyword keyword_of(std::string_view text) {
  const auto word = lowercase(text);
  if (word == "auto") return Keyword::automatic;
  if (word == "latest") return Keyword::latest;
  if (word == "best") return Keyword::best;
  return word == "never" ? Keyword::never : Keyword::none;
}

}  // namespace stepkeep
