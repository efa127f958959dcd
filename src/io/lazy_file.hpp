#pragma once

#include "io/file_system.hpp"

namespace stepkeep {

/// A file to read that is opened anew for each call.
std::unique_ptr<File> open_for_each_call(FileSystem& files, Path path);

}  // namespace stepkeep
