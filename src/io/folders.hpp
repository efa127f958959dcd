#pragma once

// The calls of `FileSystem` that Boost.Filesystem makes. Each throws std::system_error.
//
// Boost's compiled part has libstdc++'s present ABI, and beside an old LibTorch the rest of the
// core has the old one. So no std::string and no Path may cross this header.

#include <functional>
#include <string_view>

#include "io/file_system.hpp"

namespace stepkeep::folders {

FileKind kind(const char* path, Links links);
void list(const char* folder, const std::function<void(std::string_view name)>& visit);
void make(const char* folder);
void remove(const char* path);

}  // namespace stepkeep::folders
