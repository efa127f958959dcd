#pragma once

#include <cstddef>
#include <span>

namespace stepkeep {

/// As memcpy, for a destination that will have left the cache before it is read. Its stores bypass
/// the cache, which saves reading each line in only to overwrite it. memcpy does that too, but only
/// for far larger pieces than threads can share evenly.
void stream_copy(const std::byte* from, std::span<std::byte> to);

}  // namespace stepkeep
