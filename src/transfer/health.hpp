#pragma once

#include <cstddef>
#include <span>

#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// Whether `bytes`, which are whole elements, hold a value that is unhealthy in this role.
bool is_unhealthy(DType dtype, Role role, std::span<const std::byte> bytes);

}  // namespace stepkeep
