#pragma once

// What stepkeep refuses to read, and therefore refuses to write. docs/reference/format.md lists
// them.

#include <cstddef>
#include <cstdint>

namespace stepkeep::limits {

/// Any JSON document, a safetensors header included, and a list of checksums.
inline constexpr std::size_t text_bytes = 100'000'000;
/// A settings file or a pointer file.
inline constexpr std::size_t typed_bytes = 1'000'000;
inline constexpr std::size_t json_depth = 128;
inline constexpr std::size_t tensors_per_item = 1'000'000;
inline constexpr std::size_t dimensions = 64;
/// A list of stepkeep's own, such as the journal's rollbacks.
inline constexpr std::size_t list_entries = 1'000'000;
/// A generation or an epoch.
inline constexpr std::int64_t counter = std::int64_t{1} << 62U;
inline constexpr std::size_t folder_depth = 32;
/// An item's or a checkpoint's name. Prefixes and suffixes must still fit a 255-byte file name.
inline constexpr std::size_t name_bytes = 200;

}  // namespace stepkeep::limits
