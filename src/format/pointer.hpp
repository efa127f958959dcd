#pragma once

// The file that names the newest checkpoint: JSON if its name ends in ".json", else one line.

#include <filesystem>
#include <string>
#include <string_view>

#include "stepkeep/settings.hpp"

namespace stepkeep {

std::string encode_pointer(const std::filesystem::path& file, std::string_view folder, Step step);

/// The folder that the pointer `file` names, by its name or by a path. Throws Error{malformed}.
std::filesystem::path parse_pointer(const std::filesystem::path& file, std::string_view text);

}  // namespace stepkeep
