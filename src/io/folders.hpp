#pragma once

// The calls of `FileSystem` that a portable library has. Each throws std::system_error.

#include "io/file_system.hpp"

namespace stepkeep::folders {

FileKind kind(const Path& path, Links links);
std::vector<std::string> list(const Path& folder);
void make(const Path& folder);
void remove(const Path& path);

}  // namespace stepkeep::folders
