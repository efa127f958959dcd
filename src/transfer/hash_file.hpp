#pragma once

#include <functional>
#include <string>

#include "base/interrupt.hpp"
#include "io/disk.hpp"

namespace stepkeep {

std::string hash_file(const InputFile& file, const Progress& progress = {});

}  // namespace stepkeep
