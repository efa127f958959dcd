#pragma once

#include <cstdint>
#include <string_view>

namespace stepkeep {

enum class FileType : std::uint8_t { text, safetensors, pickle, other };

/// How many of a file's first bytes `type_of_file` needs.
inline constexpr std::size_t file_signature_bytes = 9;

/// Tells a file by its first bytes. `pickle` includes the zip archives of `torch.save`.
FileType type_of_file(std::string_view first_bytes);

}  // namespace stepkeep
