#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "format/checksums.hpp"

namespace stepkeep {

/// What a checkpoint's files will be once it has shed its training state.
struct SheddingNote {
  std::string manifest{};
  std::string checksums{};    ///< The commit file.
  std::string sha256_sums{};  ///< Empty unless the commit file lists one.
  std::vector<std::string> removed{};

  [[nodiscard]] Hash hash() const { return hash_of(checksums.substr(0, checksums.find(' '))); }
};

std::string encode_shedding_note(const SheddingNote& note);
/// Empty unless `text` is all of what `encode_shedding_note` has given.
std::optional<SheddingNote> parse_shedding_note(std::string_view text);

}  // namespace stepkeep
